// Kernel launches. With programmatic dependent launch (PDL), on sm_90 and newer, a kernel may start while the
// one before it in the stream finishes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/loaded_kernel.h"
#include "cascadekv/errors.h"

namespace cascadekv::cuda {

/// Every thread calls this before it touches anything but the plan's schedule, which no kernel writes.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline dim3 grid_of(std::int64_t blocks) {
  if (blocks > INT32_MAX) throw ValueError("the arrays need more than the limit of 2^31 CUDA blocks");
  return {static_cast<unsigned>(blocks)};
}

template <auto kKernel, int kMaxSharedBytes = 0, typename... Parameters>
void launch(const Queue& queue, const Geometry& geometry, const Parameters&... parameters) {
  // Never destroyed: another thread may still launch it at exit.
  static LoadedKernel& kernel = *new LoadedKernel(reinterpret_cast<const void*>(kKernel), kMaxSharedBytes);
  // The driver copies bytes, so the types must be just the kernel's.
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Parameters...)>);
  const void* addresses[] = {&parameters...};
  kernel.launch(queue, geometry, addresses);
}

}  // namespace cascadekv::cuda
