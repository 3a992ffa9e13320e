#include "backends/cpu/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/cpu.h"
#include "cascadekv/errors.h"
#include "contract/text.h"
#include "platform/default_threads.h"
#include "platform/operating_system.h"

namespace cascadekv::cpu {
namespace {

using Body = std::function<void(std::int64_t)>;

/// How long a thread that has run out of tasks spins while others still work, since another job often
/// follows.
constexpr std::chrono::microseconds kSpinWithinCall{500};
/// Long enough to last from attention to its merge, and short enough to free the cores between calls.
constexpr std::chrono::microseconds kSpinAfterCall{50};

/// It never yields, because a spinning thread of another runtime would then keep the core for a time slice.
template <typename Condition>
void spin_until(std::chrono::microseconds limit, Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!is_met() && std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

/// A number that threads can sleep on. With a condition variable they would queue for its mutex as they wake.
class alignas(64) Counter {
 public:
  std::atomic<std::uint32_t> value{0};

  void sleep_while(std::uint32_t old) {
    ++sleepers_;
    platform::wait_while_equal(value, old);
    --sleepers_;
  }

  void wake_all() {
    if (sleepers_ > 0) platform::wake_waiters(value);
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
  /// The caller's rounding and flush-to-zero modes, so that results do not depend on which thread runs a
  /// task.
  std::fenv_t float_modes{};

  void run_tasks() {
    try {
      for (std::int64_t index = next++; index < count; index = next++) body(index);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  }
};

/// The threads other than the caller's. One that wakes late finds the job gone, so nobody waits for it.
class Workers {
 public:
  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  ~Workers() {
    is_stopping_ = true;
    notify();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] int count() const { return static_cast<int>(threads_.size()); }

  void grow_to(int wanted) {
    while (count() < wanted) {
      try {
        threads_.emplace_back([this] { worker_loop(); });
      } catch (const std::system_error& error) {
        throw MemoryError(text("the system refuses thread ", count() + 2, " of ", wanted + 1, " (",
                               error.what(), "); ask set_num_threads for fewer"));
      }
      callers_core_.reset();
    }
  }

  void run(Job& job) {
    // While another runtime's idle threads spin on the other cores, the scheduler would wake the workers on
    // the caller's core, where they could only take turns with it.
    if (const int core = platform::current_core(); std::exchange(callers_core_, core) != core)
      platform::keep_off_core(threads_, core);
    std::fegetenv(&job.float_modes);
    job_ = &job;
    notify();
    job.run_tasks();
    job_ = nullptr;
    spin_until(kSpinWithinCall, [&] { return busy_.value == 0; });
    while (const std::uint32_t busy = busy_.value) busy_.sleep_while(busy);
  }

 private:
  void notify() {
    ++generation_.value;
    generation_.wake_all();
  }

  void worker_loop() {
    while (true) {
      const std::uint32_t seen = generation_.value;
      if (is_stopping_) return;
      if (job_ != nullptr) join_job();
      const auto is_notified = [&] { return generation_.value != seen; };
      spin_until(kSpinWithinCall, [&] { return is_notified() || (job_ == nullptr && busy_.value == 0); });
      spin_until(kSpinAfterCall, is_notified);
      if (!is_notified()) generation_.sleep_while(seen);
    }
  }

  /// A worker raises busy_ before it reads job_, and the caller clears job_ before it reads busy_. So the job
  /// outlives every worker that has seen it.
  void join_job() {
    ++busy_.value;
    if (Job* job = job_) {
      std::fesetenv(&job->float_modes);
      job->run_tasks();
    }
    if (--busy_.value == 0) busy_.wake_all();
  }

  Counter generation_;  // Rises for each job, and to stop.
  Counter busy_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<bool> is_stopping_{false};
  std::vector<std::thread> threads_;
  std::optional<int> callers_core_;
};

struct Pool {
  std::mutex mutex;            // Held for the length of a job.
  Workers* workers = nullptr;  // Not destroyed at exit, when a thread may still be in a call.
};

constinit Pool pool;
constinit std::atomic<int> threads_wanted{0};  // 0 until it is first set or read.

/// A forked child has none of the parent's other threads, so it starts with a new pool. The parent takes no
/// lock before a fork, because other handlers may wait there for running plans, which need this pool.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { std::construct_at(&pool); });

}  // namespace

void set_thread_count(int count) {
  const std::scoped_lock lock(pool.mutex);
  if (pool.workers != nullptr && pool.workers->count() >= count) delete std::exchange(pool.workers, nullptr);
  threads_wanted = count;
}

int thread_count() {
  if (int unset = 0; threads_wanted == unset)
    threads_wanted.compare_exchange_strong(unset, platform::default_thread_count());
  return threads_wanted;
}

void parallel_for(std::int64_t count, const Body& body) {
  Job job{count, body};
  if (count <= 1 || thread_count() == 1) {
    job.run_tasks();
  } else {
    const std::scoped_lock lock(pool.mutex);
    if (pool.workers == nullptr) pool.workers = new Workers;
    pool.workers->grow_to(thread_count() - 1);
    pool.workers->run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace cascadekv::cpu
