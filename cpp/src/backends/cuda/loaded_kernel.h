// One kernel, as the host loads and launches it.
#pragma once

#include <atomic>
#include <vector>

#include "backends/cuda/runtime.h"

namespace cascadekv::cuda {

struct Geometry {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

/// In place of a size: the kernel uses no shared memory, but runs beside an attention block, so it must ask
/// for the same split between shared memory and L1.
inline constexpr int kBesideAttention = -1;

class LoadedKernel {
 public:
  /// `max_shared_bytes` is the most dynamic shared memory that any launch asks for.
  LoadedKernel(const void* symbol, int max_shared_bytes);

  /// Through the driver API, which takes the host less time, and with programmatic dependent launch.
  void launch(const Queue& queue, const Geometry& geometry, const void** parameters);

 private:
  [[nodiscard]] cudaFunction_t load_on(int device) const;

  cudaKernel_t kernel_ = nullptr;
  int max_shared_bytes_;
  /// By device, null until loaded. Given `kernel_`, the driver would look this up in every launch.
  std::vector<std::atomic<cudaFunction_t>> functions_;
};

}  // namespace cascadekv::cuda
