// Kernel launches. With programmatic dependent launch (PDL), on sm_90 and newer, a kernel may start while the
// one before it in the stream finishes.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/runtime.h"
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

/// In place of a size: the kernel uses no shared memory, but runs beside an attention block, so it must ask
/// for the same split between shared memory and L1.
inline constexpr int kBesideAttention = -1;

/// `kMaxSharedBytes` is the most dynamic shared memory that any launch of the kernel asks for.
template <auto kKernel, int kMaxSharedBytes = 0, typename... Parameters>
void launch(const Queue& queue, const Geometry& geometry, const Parameters&... parameters) {
  static const cudaKernel_t kernel = find_kernel(reinterpret_cast<const void*>(kKernel));
  if constexpr (kMaxSharedBytes != 0) {
    static std::atomic<std::uint64_t> prepared_devices{0};
    const std::uint64_t device = queue.card.index < 64 ? std::uint64_t{1} << queue.card.index : 0;
    if ((prepared_devices & device) == 0) {
      constexpr bool kIsBeside = kMaxSharedBytes == kBesideAttention;
      check(cudaKernelSetAttributeForDevice(kernel,
                                            kIsBeside ? cudaFuncAttributePreferredSharedMemoryCarveout
                                                      : cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kIsBeside ? int{cudaSharedmemCarveoutMaxShared} : kMaxSharedBytes,
                                            queue.card.index),
            "reserve shared memory");
      prepared_devices |= device;
    }
  }
  // The driver copies bytes, so the types must be just the kernel's.
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Parameters...)>);
  const void* addresses[] = {&parameters...};
  launch_kernel(kernel, geometry, addresses, queue);
}

}  // namespace cascadekv::cuda
