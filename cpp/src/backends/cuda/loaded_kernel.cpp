#include "backends/cuda/loaded_kernel.h"

#include <cuda.h>

#include "backends/cuda/context.h"
#include "backends/cuda/cuda_devices.h"

namespace cascadekv::cuda {

LoadedKernel::LoadedKernel(const void* symbol, int max_shared_bytes)
    : max_shared_bytes_(max_shared_bytes), functions_(device_count()) {
  check(cudaGetKernel(&kernel_, symbol), "load a kernel");
}

/// Into the primary context, whose functions its green contexts share.
cudaFunction_t LoadedKernel::load_on(int device) const {
  static const auto get_function = driver_function<decltype(cuKernelGetFunction)>("cuKernelGetFunction");
  const ContextScope scope(device, ContextScope::Kind::primary);
  const OutsideCapture outside;
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    check(cudaKernelSetAttributeForDevice(kernel_, attribute, value, device), "reserve shared memory");
  };
  if (max_shared_bytes_ == kBesideAttention) {
    set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  } else if (max_shared_bytes_ > 0) {
    set(cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes_);
  }
  cudaFunction_t function = nullptr;
  check_driver(get_function(&function, kernel_), "load a kernel");
  return function;
}

void LoadedKernel::launch(const Queue& queue, const Geometry& geometry, const void** parameters) {
  static const auto launch_function = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  std::atomic<cudaFunction_t>& function = functions_[queue.card.index];
  if (function == nullptr) function = load_on(queue.card.index);

  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const auto& [grid, block, shared_bytes] = geometry;
  const CUlaunchConfig config{grid.x,
                              grid.y,
                              grid.z,
                              block.x,
                              block.y,
                              block.z,
                              static_cast<unsigned>(shared_bytes),
                              queue.stream,
                              &overlap,
                              queue.card.major >= 9 ? 1U : 0U};
  check_driver(launch_function(&config, function, const_cast<void**>(parameters), nullptr),
               "launch a kernel");
}

}  // namespace cascadekv::cuda
