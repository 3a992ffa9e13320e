#pragma once

#include "contract/arguments.h"

namespace cascadekv::cpu {

void append(const AppendArguments& arguments);

}  // namespace cascadekv::cpu
