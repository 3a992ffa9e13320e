// A mutex that is never inherited locked: `fork` waits until no other thread holds it.
#pragma once

#include <list>
#include <mutex>

namespace cascadekv {

/// A thread that holds one must not lock, create or destroy another.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  ~ForkSafeMutex();

 private:
  std::list<std::mutex*>::iterator entry_;
};

}  // namespace cascadekv
