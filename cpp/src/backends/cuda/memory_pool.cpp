#include "backends/cuda/memory_pool.h"

#include <cstdint>
#include <cstdlib>

#include "backends/cuda/context.h"

namespace cascadekv::cuda {
namespace {

/// Freed memory that the pool keeps across a synchronization, so that runs do not go back to the driver.
constexpr std::uint64_t kRetainedBytes = std::uint64_t{256} << 20U;

bool has_memory_pools(int device) {
  int is_supported = 0;
  check(cudaDeviceGetAttribute(&is_supported, cudaDevAttrMemoryPoolsSupported, device), "query a device");
  return is_supported != 0 && std::getenv("CASCADEKV_CUDA_NO_MEMORY_POOLS") == nullptr;
}

}  // namespace

MemoryPool::MemoryPool(int device) {
  if (!has_memory_pools(device)) return;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  check(cudaMemPoolCreate(&pool_, &properties), "create a memory pool");
  std::uint64_t retained = kRetainedBytes;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &retained), "set up a memory pool");
  // Otherwise an allocation could make its stream wait for another one, to reuse what that will free.
  int no = 0;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowInternalDependencies, &no),
        "set up a memory pool");
}

void* MemoryPool::take(size_t bytes, cudaStream_t stream) {
  const OutsideCapture outside;
  void* memory = nullptr;
  check(
      pool_ == nullptr ? cudaMalloc(&memory, bytes) : cudaMallocFromPoolAsync(&memory, bytes, pool_, stream),
      "allocate memory for a plan");
  return memory;
}

void MemoryPool::give_back(void* memory, cudaStream_t stream) noexcept {
  const OutsideCapture outside;
  pool_ == nullptr ? cudaFree(memory) : cudaFreeAsync(memory, stream);
}

std::shared_ptr<void> MemoryPool::allocate(size_t bytes, Device /*device*/, Stream stream) {
  return {take(bytes, native(stream)), [this, stream](void* memory) { give_back(memory, native(stream)); }};
}

}  // namespace cascadekv::cuda
