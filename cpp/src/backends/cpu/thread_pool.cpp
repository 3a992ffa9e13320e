#include "backends/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/cpu.h"

namespace cascadekv::cpu {
namespace {

using Body = std::function<void(std::int64_t)>;

/// Long enough to bridge the two phases of one call, short enough to leave the cores to others between calls.
constexpr std::chrono::microseconds kSpinTime{50};

int available_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

/// It does not yield: a thread of another runtime that is also spinning would keep the core for a whole
/// slice.
template <typename Condition>
void spin_briefly(Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_met() && std::chrono::steady_clock::now() < deadline) {
  }
}

/// One parallel_for. It lives on its caller's stack.
struct Job {
  std::int64_t count;
  const Body& body;
  std::atomic<std::int64_t> next{0};
  std::atomic_flag has_failed{};
  std::exception_ptr failure{};

  void drain() {
    try {
      for (std::int64_t index = next++; index < count; index = next++) body(index);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  }
};

/// The threads beside the caller's. One that wakes late finds the job withdrawn, so nobody waits for it.
class Helpers {
 public:
  Helpers() = default;
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;

  ~Helpers() {
    announce([&] { is_stopping_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }

  void grow_to(size_t count) {
    while (threads_.size() < count) {
      threads_.emplace_back([this] { serve(); });
      avoided_core_ = -1;
    }
  }

  void run(Job& job) {
    avoid_callers_core();
    announce([&] { job_ = &job; });
    job.drain();
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    lock.unlock();
    const auto is_idle = [&] { return busy_ == 0; };
    spin_briefly(is_idle);
    lock.lock();
    idle_.wait(lock, is_idle);
  }

 private:
  /// When another runtime's idle threads spin on the other cores, the scheduler would wake helpers on the
  /// caller's core, and the two would only take turns.
  void avoid_callers_core() {
#ifdef __linux__
    const int core = sched_getcpu();
    if (std::exchange(avoided_core_, core) == core || core < 0) return;
    cpu_set_t others;
    if (sched_getaffinity(0, sizeof(others), &others) != 0 || CPU_COUNT(&others) < 2) return;
    CPU_CLR(core, &others);
    for (std::thread& thread : threads_)
      pthread_setaffinity_np(thread.native_handle(), sizeof(others), &others);
#endif
  }

  template <typename Change>
  void announce(Change change) {
    {
      const std::scoped_lock lock(mutex_);
      change();
      ++announcements_;
    }
    announced_.notify_all();
  }

  void serve() {
    std::uint64_t seen = 0;
    const auto has_news = [&] { return announcements_ != seen; };
    while (true) {
      spin_briefly(has_news);
      std::unique_lock lock(mutex_);
      announced_.wait(lock, has_news);
      seen = announcements_;
      if (is_stopping_) return;
      Job* job = job_;
      if (job == nullptr) continue;
      ++busy_;
      lock.unlock();
      job->drain();
      lock.lock();
      if (--busy_ == 0) idle_.notify_one();
    }
  }

  std::mutex mutex_;  // Guards every change below. The atomics may be polled without it.
  std::condition_variable announced_;
  std::condition_variable idle_;
  std::atomic<std::uint64_t> announcements_{0};
  std::atomic<int> busy_{0};
  Job* job_ = nullptr;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
  int avoided_core_ = -1;
};

struct Pool {
  std::mutex turn;
  std::atomic<int> threads{available_cores()};
  std::unique_ptr<Helpers> helpers;
};

/// Never destroyed: a thread may still be in a call when the process exits.
Pool& pool() {
  static Pool* const instance = [] {
    pthread_atfork([] { pool().turn.lock(); }, [] { pool().turn.unlock(); },
                   [] {
                     // The child has none of the helper threads, so it cannot join them.
                     [[maybe_unused]] const Helpers* abandoned = pool().helpers.release();
                     pool().turn.unlock();
                   });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

void set_thread_count(int count) {
  const std::scoped_lock lock(pool().turn);
  if (count < pool().threads) pool().helpers.reset();
  pool().threads = count;
}

int thread_count() { return pool().threads; }

void parallel_for(std::int64_t count, const Body& body) {
  Job job{count, body};
  if (count <= 1 || thread_count() == 1) {
    job.drain();
  } else {
    Pool& shared = pool();
    const std::scoped_lock lock(shared.turn);
    if (!shared.helpers) shared.helpers = std::make_unique<Helpers>();
    shared.helpers->grow_to(shared.threads - 1);
    shared.helpers->run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace cascadekv::cpu
