#include "backends/cuda/runtime.h"

#include <cuda.h>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cuda {
namespace {

/// CUDA 12.4, the first with green contexts. It fixes the signatures of the driver functions.
constexpr unsigned kDriverApiVersion = 12040;
/// The fraction of its peak bandwidth that a card's memory sustains.
constexpr double kSustainedBandwidth = 0.93;

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "query a device");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // A later call should not inherit it.
  const std::string message = text("CUDA failed to ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw DeviceMemoryError(message);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    throw DeviceError(text(message, "; this build has machine code for " CASCADEKV_MACHINE_CODE
                                    ", so build again with this card in CASCADEKV_CUDA_ARCHITECTURES"));
  }
  throw DeviceError(message);
}

Card Card::query(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "query a device");
  const double transfers_per_ns =
      2e-6 * attribute(cudaDevAttrMemoryClockRate, index);  // The clock is in kHz.
  return {
      .index = index,
      .name = properties.name,
      .major = properties.major,
      .minor = properties.minor,
      .multiprocessors = properties.multiProcessorCount,
      .memory = properties.totalGlobalMem,
      .shared_per_multiprocessor = properties.sharedMemPerMultiprocessor,
      .bytes_per_ns = std::max(50.0, kSustainedBandwidth * transfers_per_ns * properties.memoryBusWidth / 8)};
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kDriverApiVersion, cudaEnableDefault),
        "open the driver");
  if (function == nullptr) throw DeviceError(text("the CUDA driver lacks ", name));
  return function;
}

cudaKernel_t find_kernel(const void* symbol) {
  cudaKernel_t kernel = nullptr;
  check(cudaGetKernel(&kernel, symbol), "load a kernel");
  return kernel;
}

void launch_kernel(cudaKernel_t kernel, const Geometry& geometry, const void** parameters,
                   const Queue& queue) {
  static const auto launch =
      reinterpret_cast<decltype(&cuLaunchKernelEx)>(driver_function("cuLaunchKernelEx"));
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
  // The driver and the runtime number their errors alike.
  check(static_cast<cudaError_t>(
            launch(&config, reinterpret_cast<CUfunction>(kernel), const_cast<void**>(parameters), nullptr)),
        "launch a kernel");
}

}  // namespace cascadekv::cuda
