// The host entry points of the kernels that write a KV cache.
#pragma once

#include "backends/cuda/runtime.h"
#include "contract/arguments.h"

namespace cascadekv::cuda {

/// A slot outside the cache, other than -1, is written to `bad_slot`, which is mapped host memory.
void append(const AppendArguments& arguments, int64_t* bad_slot, const Queue& queue);
void copy_pages(const PageCopyArguments& arguments, const Queue& queue);

}  // namespace cascadekv::cuda
