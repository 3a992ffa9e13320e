#pragma once

#include "contract/arguments.h"

namespace cascadekv::cpu {

void copy_pages(const PageCopyArguments& arguments);

}  // namespace cascadekv::cpu
