#include "backends/cuda/runtime.h"

#include <algorithm>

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

void* driver_address(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kDriverApiVersion, cudaEnableDefault),
        "open the driver");
  if (function == nullptr) throw DeviceError(text("the CUDA driver lacks ", name));
  return function;
}

}  // namespace cascadekv::cuda
