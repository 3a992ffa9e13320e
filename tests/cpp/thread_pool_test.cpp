// The CPU's thread pool, and the cgroup quota that limits its default size.
#include "backends/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "backends/cpu/cpu.h"
#include "platform/default_threads.h"

namespace cascadekv::test {
namespace {

class ThreadPool : public testing::Test {
 protected:
  void SetUp() override { cpu::set_thread_count(4); }
  void TearDown() override { cpu::set_thread_count(previous_); }

 private:
  int previous_ = cpu::thread_count();
};

TEST_F(ThreadPool, OthersTakeTheTasksBehindALongOne) {
  constexpr int kShortTasks = 100;
  std::atomic<int> finished{0};
  int finished_meanwhile = 0;
  cpu::parallel_for(1 + kShortTasks, [&](int64_t index) {
    if (index > 0) {
      ++finished;
      return;
    }
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    while (finished < kShortTasks && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    finished_meanwhile = finished;
  });
  EXPECT_EQ(finished_meanwhile, kShortTasks);
}

TEST_F(ThreadPool, RunsEachTaskOnceWhetherWorkersSpinOrSleep) {
  for (int call = 0; call < 300; ++call) {
    std::vector<int> visits(2 + call % 9);
    cpu::parallel_for(std::ssize(visits), [&](int64_t index) {
      if (call % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(index));
      ++visits[index];
    });
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1)) << call;
    std::this_thread::sleep_for(std::chrono::microseconds(call % 3 == 0 ? call : 0));
  }
}

TEST_F(ThreadPool, WorkersRoundAsTheCallerDoes) {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    std::vector<int> modes(16);
    cpu::parallel_for(std::ssize(modes), [&](int64_t index) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      modes[index] = std::fegetround();
    });
    EXPECT_EQ(modes, std::vector<int>(modes.size(), mode));
  }
}

TEST_F(ThreadPool, ReportsAFailureAndKeepsWorking) {
  const auto fail_once = [](int64_t index) {
    if (index == 17) throw std::length_error("task 17");
  };
  EXPECT_THROW(cpu::parallel_for(64, fail_once), std::length_error);
  std::atomic<int64_t> sum{0};
  cpu::parallel_for(64, [&](int64_t index) { sum += index; });
  EXPECT_EQ(sum, 63 * 64 / 2);
}

TEST_F(ThreadPool, AForkDuringAJobWaitsForNothingAndTheChildHasAPool) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads in the fork of a process that has several";
#endif
  std::atomic<bool> has_started{false};
  std::atomic<bool> has_forked{false};
  std::thread caller([&] {
    cpu::parallel_for(2, [&](int64_t /*index*/) {
      has_started = true;
      while (!has_forked) std::this_thread::yield();
    });
  });
  while (!has_started) std::this_thread::yield();
  pid_t child = -1;
  // Unless the newest thread forks, QEMU 7 aborts when the child starts a thread.
  std::thread([&] {
    child = fork();
    if (child != 0) return;
    alarm(60);
    std::atomic<int64_t> sum{0};
    cpu::parallel_for(64, [&](int64_t index) { sum += index; });
    _exit(sum == 63 * 64 / 2 && cpu::thread_count() == 4 ? 0 : 1);
  }).join();
  has_forked = true;
  caller.join();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// Lays out the files of /proc and /sys in a temporary folder.
class CgroupQuota : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& lines) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << lines << '\n';
  }
  void write_v1(const std::string& folder, int quota) const {
    write(folder + "/cpu.cfs_quota_us", std::to_string(quota));
    write(folder + "/cpu.cfs_period_us", "50000");
  }
  [[nodiscard]] std::optional<int> limit() const { return platform::cgroup_core_limit(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "cascadekv_cgroups_" + std::to_string(getpid());
};

TEST_F(CgroupQuota, V2TakesTheLowestOfAGroupAndItsAncestorsRoundedUp) {
  EXPECT_EQ(limit(), std::nullopt);
  write("proc/self/mountinfo",
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 21 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  write("proc/self/cgroup", "0::/pods/a:b/job");
  write("sys/fs/cgroup/pods/a:b/job/cpu.max", "max 100000");
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000");
  EXPECT_EQ(limit(), std::nullopt);
  write("sys/fs/cgroup/pods/a:b/job/cpu.max", "800000 100000");
  EXPECT_EQ(limit(), 8);
  write("sys/fs/cgroup/pods/cpu.max", "250000 100000");
  EXPECT_EQ(limit(), 3);
  write("sys/fs/cgroup/pods/a:b/cpu.max", "1000 100000");
  EXPECT_EQ(limit(), 1);
}

TEST_F(CgroupQuota, V2InANamespaceIsAtTheMountPoint) {
  write("proc/self/mountinfo", "30 21 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup rw");
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "400000 100000");
  EXPECT_EQ(limit(), 4);
  write("proc/self/cgroup", "0::/../elsewhere");
  EXPECT_EQ(limit(), std::nullopt);
}

TEST_F(CgroupQuota, V1FindsTheCpuControllerBelowTheMountedGroup) {
  write("proc/self/mountinfo",
        "31 30 0:27 /box /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "32 30 0:28 /box /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "33 30 0:29 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw");
  write("proc/self/cgroup", "4:cpuset:/box\n3:cpu,cpuacct:/box/job\n0::/");
  write_v1("sys/fs/cgroup/cpuset", 50'000);
  write_v1("sys/fs/cgroup/cpu,cpuacct", -1);
  write_v1("sys/fs/cgroup/cpu,cpuacct/job", -1);
  EXPECT_EQ(limit(), std::nullopt);
  write_v1("sys/fs/cgroup/cpu,cpuacct", 300'000);
  EXPECT_EQ(limit(), 6);
  write_v1("sys/fs/cgroup/cpu,cpuacct/job", 100'000);
  EXPECT_EQ(limit(), 2);
}

}  // namespace
}  // namespace cascadekv::test
