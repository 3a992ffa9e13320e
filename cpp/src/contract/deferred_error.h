#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace cascadekv {

/// The message of an error that arose after its call had returned, until another call reports it.
/// Any thread may use it, and none waits.
class DeferredError {
 public:
  DeferredError() = default;
  DeferredError(const DeferredError&) = delete;
  DeferredError& operator=(const DeferredError&) = delete;
  ~DeferredError() { delete message_.load(); }

  void keep(std::string message) { delete message_.exchange(new std::string(std::move(message))); }
  /// Null if there is none.
  std::unique_ptr<std::string> take() {
    if (message_.load(std::memory_order_relaxed) == nullptr) return nullptr;
    return std::unique_ptr<std::string>(message_.exchange(nullptr));
  }

 private:
  std::atomic<std::string*> message_ = nullptr;
};

}  // namespace cascadekv
