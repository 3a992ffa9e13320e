#pragma once

#include "backends/cpu/kernels.h"

namespace cascadekv::cpu {

void append(const Kernels& kernels, const AppendArguments& arguments);

}  // namespace cascadekv::cpu
