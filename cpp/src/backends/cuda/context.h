// CUDA contexts, graph capture and events.
#pragma once

#include "backends/cuda/runtime.h"

namespace cascadekv::cuda {

/// Makes a context of `device` current for a scope, and leaves the thread's context stack as it found it.
class ContextScope {
 public:
  enum class Kind : std::uint8_t {
    callers,  ///< The caller's green context if one is current, and otherwise the primary context.
    primary,  ///< For objects that may outlive a green context.
  };

  explicit ContextScope(int device, Kind kind = Kind::callers);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  [[nodiscard]] bool is_primary() const { return is_primary_; }

 private:
  bool is_primary_ = true;
  bool has_pushed_ = false;
};

/// Allows housekeeping calls that would otherwise invalidate a graph capture in progress.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A graph capture in progress, or none.
struct Capture {
  cudaGraph_t graph = nullptr;
  unsigned long long id = 0;

  static Capture of(cudaStream_t stream);
  explicit operator bool() const { return graph != nullptr; }
};

class Event {
 public:
  explicit Event(int device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  [[nodiscard]] cudaEvent_t get() const { return event_; }
  [[nodiscard]] bool has_happened() const { return cudaEventQuery(event_) == cudaSuccess; }
  void record(cudaStream_t stream) { check(cudaEventRecord(event_, stream), "record an event"); }
  /// Later work on `stream` waits for the event.
  void precede(cudaStream_t stream) const { check(cudaStreamWaitEvent(stream, event_), "order two streams"); }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace cascadekv::cuda
