#pragma once

#include "backends/cpu/kernels.h"

namespace cascadekv::cpu {

/// The pool's threads spin for a moment after a job, and can then share even a small merge.
enum class Threads : std::uint8_t { asleep, awake };

void merge(const Kernels& kernels, const MergeArguments& arguments, Threads threads = Threads::asleep);
void merge_pair(const Kernels& kernels, const MergePairArguments& arguments);

}  // namespace cascadekv::cpu
