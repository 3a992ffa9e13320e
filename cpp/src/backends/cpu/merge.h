#pragma once

#include "backends/cpu/kernels.h"

namespace cascadekv::cpu {

void merge(const Kernels& kernels, const MergeArguments& arguments);
void merge_pair(const Kernels& kernels, const MergePairArguments& arguments);

}  // namespace cascadekv::cpu
