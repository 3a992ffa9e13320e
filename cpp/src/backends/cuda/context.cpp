#include "backends/cuda/context.h"

#include <cuda.h>

#include <mutex>
#include <vector>

#include "backends/cuda/cuda_devices.h"
#include "cascadekv/errors.h"

namespace cascadekv::cuda {
namespace {

/// The runtime API cannot do this: cudaSetDevice replaces a green context, and creates a context on each
/// device that it names.
class Contexts {
 public:
  static Contexts& get() {
    static Contexts& contexts = *new Contexts;  // Never destroyed: a plan may be freed at exit.
    return contexts;
  }

  [[nodiscard]] CUcontext current() const {
    CUcontext context = nullptr;
    get_current_(&context);
    return context;
  }

  CUcontext primary(int device) {
    Primary& entry = primaries_.at(device);
    std::call_once(entry.is_retained,
                   [&] { check_driver(retain_(&entry.context, device), "create a context"); });
    return entry.context;
  }

  /// Of the current context.
  [[nodiscard]] bool is_green_on(int device) const {
    CUdevice its_device = -1;
    CUgreenCtx green = nullptr;
    return get_device_(&its_device) == CUDA_SUCCESS && its_device == device &&
           get_green_(nullptr, &green) == CUDA_SUCCESS && green != nullptr;
  }

  void push(CUcontext context) const { check_driver(push_(context), "make a context current"); }
  void pop() const { pop_(nullptr); }
  /// The runtime would first give the thread a context.
  void destroy(CUevent event) const { destroy_event_(event); }

 private:
  struct Primary {
    std::once_flag is_retained;
    CUcontext context = nullptr;
  };

  std::vector<Primary> primaries_ = std::vector<Primary>(device_count());
  decltype(&cuCtxGetCurrent) get_current_ = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxGetDevice) get_device_ = driver_function<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
  decltype(&cuCtxPushCurrent) push_ = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(&cuCtxPopCurrent) pop_ = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
  decltype(&cuDevicePrimaryCtxRetain) retain_ =
      driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuStreamGetGreenCtx) get_green_ =
      driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  decltype(&cuEventDestroy) destroy_event_ = driver_function<decltype(cuEventDestroy)>("cuEventDestroy");
};

}  // namespace

ContextScope::ContextScope(int device, Kind kind) {
  Contexts& contexts = Contexts::get();
  CUcontext primary = contexts.primary(device);
  CUcontext current = contexts.current();
  if (current == primary) return;
  if (kind == Kind::callers && current != nullptr && contexts.is_green_on(device)) {
    is_primary_ = false;
    return;
  }
  contexts.push(primary);
  has_pushed_ = true;
}

ContextScope::~ContextScope() {
  if (has_pushed_) Contexts::get().pop();
}

Capture Capture::of(cudaStream_t stream) {
  Capture capture;
  if (stream == nullptr) return capture;  // The legacy default stream cannot be captured.
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph), "query a stream");
  return status == cudaStreamCaptureStatusActive ? capture : Capture{};
}

Event::Event(int device) {
  const ContextScope scope(device, ContextScope::Kind::primary);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

Event::~Event() { Contexts::get().destroy(event_); }

}  // namespace cascadekv::cuda
