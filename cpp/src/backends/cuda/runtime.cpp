#include "backends/cuda/runtime.h"

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cuda {
namespace {

/// Of the pin rate.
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
  if (status == cudaErrorMemoryAllocation) throw MemoryError(message);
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

DeviceScope::DeviceScope(int index) {
  int current = index;
  if (cudaGetDevice(&current) == cudaSuccess && current != index) previous_ = current;
  cudaSetDevice(index);  // Also gives a new thread its context.
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

cudaGraph_t capturing_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "query a stream");
  return status == cudaStreamCaptureStatusActive ? graph : nullptr;
}

}  // namespace cascadekv::cuda
