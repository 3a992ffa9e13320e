// Thin guards over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cascadekv/device.h"

namespace cascadekv::cuda {

/// Throws DeviceMemoryError or DeviceError. `action` completes "CUDA failed to ...".
void check(cudaError_t status, const char* action);
/// For a CUresult. The driver and the runtime number their errors alike.
inline void check_driver(int result, const char* action) { check(static_cast<cudaError_t>(result), action); }

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

struct Card {
  int index;
  std::string name;
  int major;
  int minor;
  int multiprocessors;
  size_t memory;
  size_t shared_per_multiprocessor;
  double bytes_per_ns;  ///< What its memory sustains in reads.

  static Card query(int index);
};

/// Where a kernel is launched.
struct Queue {
  const Card& card;
  cudaStream_t stream;
};

void* driver_address(const char* name);

/// A function of the driver, which is never linked.
template <typename Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_address(name));
}

}  // namespace cascadekv::cuda
