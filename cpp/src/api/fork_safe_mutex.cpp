#include "api/fork_safe_mutex.h"

#include <pthread.h>

namespace cascadekv {
namespace {

struct Registry {
  std::mutex mutex;
  std::list<std::mutex*> members;
};

Registry& registry();

void lock_all() {
  registry().mutex.lock();
  for (std::mutex* member : registry().members) member->lock();
}

void unlock_all() {
  for (std::mutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

/// Never destroyed, because a static plan may outlive it.
Registry& registry() {
  static Registry* const instance = [] {
    pthread_atfork(lock_all, unlock_all, unlock_all);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  entry_ = registry().members.insert(registry().members.end(), this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().members.erase(entry_);
}

}  // namespace cascadekv
