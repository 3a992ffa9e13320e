#include "backends/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <climits>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/cpu.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cpu {
namespace {

using Body = std::function<void(std::int64_t)>;

/// How long a thread that has run out of tasks waits awake for the others, since more work often follows.
constexpr std::chrono::microseconds kSpinWithinCall{500};
/// Long enough to bridge the two phases of one call, short enough to leave the cores to others between calls.
constexpr std::chrono::microseconds kSpinAfterCall{50};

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
void spin_until(std::chrono::microseconds limit, Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!is_met() && std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

/// A number that threads can sleep on. With a condition variable they would queue for its mutex as they wake,
/// and std::atomic::wait yields before it sleeps.
class alignas(64) Counter {
 public:
  std::atomic<std::uint32_t> value{0};

  void sleep_while(std::uint32_t old) {
    ++sleepers_;
#ifdef __linux__
    while (value == old) syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, old, nullptr);
#else
    value.wait(old);
#endif
    --sleepers_;
  }

  void wake_all() {
    if (sleepers_ == 0) return;
#ifdef __linux__
    syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX);
#else
    value.notify_all();
#endif
  }

 private:
  std::atomic<int> sleepers_{0};
};

/// One parallel_for. It lives on its caller's stack.
struct Job {
  std::int64_t count;
  const Body& body;
  std::atomic<std::int64_t> next{0};
  std::atomic_flag has_failed{};
  std::exception_ptr failure{};
  /// The caller's rounding and flushing of subnormals, so that bits do not depend on who takes a task.
  std::fenv_t arithmetic{};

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
    is_stopping_ = true;
    announce();
    for (std::thread& thread : threads_) thread.join();
  }

  void grow_to(size_t count) {
    while (threads_.size() < count) {
      try {
        threads_.emplace_back([this] { serve(); });
      } catch (const std::system_error& error) {
        throw MemoryError(text("the system refuses thread ", threads_.size() + 2, " of ", count + 1, " (",
                               error.what(), "); ask set_num_threads for fewer"));
      }
      avoided_core_ = -1;
    }
  }

  void run(Job& job) {
    avoid_callers_core();
    std::fegetenv(&job.arithmetic);
    job_ = &job;
    announce();
    job.drain();
    job_ = nullptr;
    spin_until(kSpinWithinCall, [&] { return busy_.value == 0; });
    while (const std::uint32_t busy = busy_.value) busy_.sleep_while(busy);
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

  void announce() {
    ++announcements_.value;
    announcements_.wake_all();
  }

  void serve() {
    while (true) {
      const std::uint32_t seen = announcements_.value;
      if (is_stopping_) return;
      if (job_ != nullptr) help();
      const auto has_news = [&] { return announcements_.value != seen; };
      spin_until(kSpinWithinCall, [&] { return has_news() || (job_ == nullptr && busy_.value == 0); });
      spin_until(kSpinAfterCall, has_news);
      if (!has_news()) announcements_.sleep_while(seen);
    }
  }

  /// A helper is counted before it looks at the job, and the caller withdraws the job before it counts.
  void help() {
    ++busy_.value;
    if (Job* job = job_) {
      std::fesetenv(&job->arithmetic);
      job->drain();
    }
    if (--busy_.value == 0) busy_.wake_all();
  }

  Counter announcements_;
  Counter busy_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<bool> is_stopping_{false};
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
    // A forked child has none of the parent's other threads, so it cannot join them or wait for their lock.
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool{{}, pool().threads.load(), {}}; });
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
