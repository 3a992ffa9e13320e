// The library's own stream-ordered device memory.
#pragma once

#include "backends/cuda/runtime.h"
#include "cascadekv/allocator.h"

namespace cascadekv::cuda {

/// Some virtual GPUs have no memory pools. There it takes cudaMalloc, and freeing waits for the device.
class MemoryPool final : public Allocator {
 public:
  explicit MemoryPool(int device);

  std::shared_ptr<void> allocate(size_t bytes, Device device, Stream stream) override;

  [[nodiscard]] void* take(size_t bytes, cudaStream_t stream);
  void give_back(void* memory, cudaStream_t stream) noexcept;

 private:
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace cascadekv::cuda
