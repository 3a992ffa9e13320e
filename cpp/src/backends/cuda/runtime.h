// Thin guards over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cascadekv/device.h"

namespace cascadekv::cuda {

/// Throws DeviceMemoryError or DeviceError. `action` completes "CUDA failed to ...".
void check(cudaError_t status, const char* action);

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

struct Geometry {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

/// A function of the driver, which is never linked.
void* driver_function(const char* name);
cudaKernel_t find_kernel(const void* symbol);
/// Through the driver API, which takes the host less time, and with programmatic dependent launch.
void launch_kernel(cudaKernel_t kernel, const Geometry& geometry, const void** parameters,
                   const Queue& queue);

}  // namespace cascadekv::cuda
