// Thin guards over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cascadekv/device.h"

namespace cascadekv::cuda {

/// Throws MemoryError or DeviceError. `action` completes "CUDA failed to ...".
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
/// Straight through the driver, which takes the host less time. The kernel may start before the last one
/// ends.
void launch_kernel(cudaKernel_t kernel, const Geometry& geometry, const void** parameters,
                   const Queue& queue);

/// Makes a device current on this thread for a scope. It never throws: the next call reports a failure.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;  // -1: nothing to restore.
};

/// Allows housekeeping calls that a graph capture in progress would otherwise take for its own.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// The graph that `stream` is capturing, or null.
cudaGraph_t capturing_graph(cudaStream_t stream);

class Event {
 public:
  Event() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  [[nodiscard]] cudaEvent_t get() const { return event_; }
  void record(cudaStream_t stream) { check(cudaEventRecord(event_, stream), "record an event"); }
  void delay(cudaStream_t stream) const { check(cudaStreamWaitEvent(stream, event_), "order two streams"); }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace cascadekv::cuda
