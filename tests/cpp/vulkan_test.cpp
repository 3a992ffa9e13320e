// What only Vulkan has: its limits, its queue and its failures. Faults are made by replacing a function in
// the table of a device that the test opens for itself.
#ifdef CASCADEKV_WITH_VULKAN

#include <sys/mman.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <tuple>
#include <utility>

#include "backends/vulkan/executor.h"
#include "backends/vulkan/gpu.h"
#include "backends/vulkan/launches.h"
#include "backends/vulkan/operations.h"
#include "plan/planner.h"
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

using vulkan::Dialect;
using vulkan::Gpu;
using vulkan::PhysicalDevice;

constexpr size_t kMiB = 1 << 20;
constexpr HeadShape kHeads{8, 2, 64, DType::float16};

class Vulkan : public DeviceTest {
 protected:
  [[nodiscard]] const PhysicalDevice& physical() const { return vulkan::physical_devices()[device.index]; }
  /// Like the library's own, it is never destroyed.
  [[nodiscard]] Gpu& spare_gpu() const {
    static auto& opened = *new std::list<Gpu>;
    return opened.emplace_back(physical());
  }
};

std::vector<Case> on_vulkan() {
  std::vector<Case> cases = on_each_family();
  std::erase_if(cases, [](const Case& test) { return test.device != "vulkan"; });
  return cases;
}

CASCADEKV_INSTANTIATE(Small, Vulkan, on_vulkan());

template <typename Exception, typename Work>
std::string message_of(Work work) {
  try {
    work();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

#define EXPECT_SAYS(message, words) EXPECT_PRED_FORMAT2(testing::IsSubstring, words, message)

TEST_P(Vulkan, TheDriverIsSetUpAsTheEnvironmentAsks) {
  std::ignore = Array({1}, DType::float32, device);
  if (const char* width = std::getenv("LP_NATIVE_VECTOR_WIDTH");
      width != nullptr && physical().name.starts_with("llvmpipe")) {
    EXPECT_EQ(physical().subgroup_size, std::stoi(width) / 32);
  }
  if (const char* baseline = std::getenv("CASCADEKV_VULKAN_BASELINE");
      baseline != nullptr && *baseline == '1') {
    EXPECT_EQ(physical().dialect, Dialect::baseline);
    EXPECT_FALSE(physical().has_timeline_semaphores);
  }
  std::ifstream maps("/proc/self/maps");
  const bool has_layer =
      std::string(std::istreambuf_iterator(maps), {}).find("khronos_validation") != std::string::npos;
  EXPECT_TRUE(has_layer || std::getenv("VK_INSTANCE_LAYERS") == nullptr)
      << "the validation layer is not installed";
}

/// A module's first instructions declare its capabilities.
std::set<uint32_t> capabilities_of(vulkan::Spirv code) {
  constexpr uint32_t kOpCapability = 2U << 16U | 17U;  // With its length in words.
  std::set<uint32_t> capabilities;
  for (size_t word = 5; code[word] == kOpCapability; word += 2) capabilities.insert(code[word + 1]);
  return capabilities;
}

TEST(VulkanShaders, TheLesserDialectsAskForNoMoreThanTheyPromise) {
  constexpr uint32_t kShader = 1;
  constexpr uint32_t kSignedZeroInfNanPreserve = 4466;
  constexpr uint32_t kPhysicalStorageBufferAddresses = 5347;
  constexpr uint32_t kSpirv13 = 0x10300;
  namespace shaders = vulkan::shaders;
  for (const vulkan::Shader shader : {shaders::append, shaders::attend_portable, shaders::copy_pages,
                                      shaders::merge, shaders::merge_pair}) {
    EXPECT_EQ(shader(Dialect::baseline)[1], kSpirv13);
    EXPECT_EQ(capabilities_of(shader(Dialect::baseline)),
              std::set({kShader, kPhysicalStorageBufferAddresses}));
    EXPECT_EQ(capabilities_of(shader(Dialect::narrow)),
              std::set({kShader, kSignedZeroInfNanPreserve, kPhysicalStorageBufferAddresses}));
  }
}

TEST_P(Vulkan, ThreadsWaitForTheirOwnWorkWhileOthersSubmit) {
  Gpu& gpu = spare_gpu();
  std::vector<std::thread> threads;
  for (int32_t first = 0; first < 4000; first += 1000) {
    threads.emplace_back([&gpu, first] {
      const std::shared_ptr<void> memory = gpu.memory.allocate(4);
      for (int32_t value = first; value < first + 100; ++value) {
        int32_t returned = -1;
        gpu.upload(memory.get(), &value, 4);
        gpu.download(&returned, memory.get(), 4);
        ASSERT_EQ(returned, value);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_P(Vulkan, ReadsAndWritesTheLastPageOfAPoolPastTheBindingRange) {
  constexpr int64_t kPageBytes = int64_t{2} * 16 * 2 * 64 * 2;
  const auto wanted = static_cast<uint64_t>(1.1 * physical().limits.maxStorageBufferRange);
  const uint64_t largest = physical().largest_allocation - kPageBytes;  // SwiftShader pads a buffer.
  const auto pages = static_cast<int32_t>(std::min(wanted, largest) / kPageBytes);
  const Buffer pool(Array({pages, 2, 16, 2, 64}, DType::float16, device));
  const Problem problem = Problem::normal(dense_scenario(16, 3), kHeads, random);
  const Tensor k = select(pool, 1, 0);
  const Tensor v = select(pool, 1, 1);
  Values slots;
  for (int slot = 0; slot < 16; ++slot) slots.push_back(16.0 * (pages - 1) + slot);
  const Problem placed = problem.on(device);
  append_kv(k, v, select(placed.k, 0, 0), select(placed.v, 0, 0),
            array_of(slots, {16}, DType::int64, device));
  EXPECT_TRUE(same_bits(select(v, 0, pages - 1), problem.v));

  Scenario scenario = problem.scenario;
  scenario.tables[0].indices = {pages - 1};
  const Result result = placed.blank_result();
  paged_attention(placed.q, k, v, scenario.batch(), result.output());
  EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_vector(kHeads.dtype, kHeads.head_dim)));
}

TEST_P(Vulkan, AnArrayPastTheAllocationLimitIsRefusedByName) {
  const auto bytes =
      static_cast<int64_t>(std::min<uint64_t>(physical().largest_allocation, uint64_t{1} << 60U) + 1);
  if (static_cast<uint64_t>(bytes) <= physical().largest_allocation)
    GTEST_SKIP() << "the driver states no limit";
  EXPECT_SAYS(message_of<MemoryError>([&] { Array({bytes}, DType::boolean, device); }),
              "maxMemoryAllocationSize");
}

TEST_P(Vulkan, ATaskOfSeveralPassesKeepsItsState) {
  const int32_t pass =
      vulkan::choose_kernel(physical(), {8, 2, 64, 64, DType::float16, DType::float16}).pass_keys;
  Scenario scenario = shared_prefix(0, {2 * pass + 5, pass, 7, pass + 1}, 2, 16, random);
  scenario.options = {.causal = true, .num_splits = 1};
  const Problem problem = Problem::normal(scenario, kHeads, random);
  EXPECT_TRUE(matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_element(kHeads.dtype)));
}

TEST_P(Vulkan, AVeryLongPrefillIsCutIntoShortDispatches) {
  constexpr int32_t kTokens = 1 << 18;
  const Heads heads{8, 2, 128, 128, DType::float16, DType::float16};
  const vulkan::Kernel kernel = vulkan::choose_kernel(physical(), heads);
  const Scenario scenario = dense_scenario(kTokens, kTokens);
  Schedule schedule =
      planner::make_plan(scenario.batch(), {.causal = true}, heads, kernel.model, {}).schedule;
  const vulkan::Launches launches = vulkan::make_launches(physical(), kernel, heads, schedule);

  const ScheduleView view = schedule.view();
  std::vector<int32_t> passes_run(view.tasks, 0);
  for (const vulkan::Launch& launch : launches.list) {
    ASSERT_TRUE(launch.time <= vulkan::kMaxSubmissionTime ||
                std::cmp_less_equal(launch.tasks, kernel.model.workers));
    for (uint32_t task = launch.push_constants.first_group;
         task < launch.push_constants.first_group + launch.tasks; ++task) {
      ASSERT_EQ(passes_run.at(task)++, launch.push_constants.pass);
    }
  }
  for (int32_t task = 0; task < view.tasks; ++task) {
    const WorkItem item = view.task(task).item;
    ASSERT_GE(passes_run[task] * kernel.pass_keys, item.key_end - item.key_begin);
  }
  EXPECT_LE(launches.carry_bytes, 64 << 20);
}

TEST_P(Vulkan, WorkPastTheBudgetGoesInAnotherSubmission) {
  Gpu& gpu = spare_gpu();
  const std::array<std::byte, vulkan::Queue::kUniformBytes> arguments{};
  const vulkan::Dispatch idle{
      gpu.pipelines.get(vulkan::shaders::merge_pair, {}), arguments, {}, 0, 0.4 * vulkan::kMaxSubmissionTime};
  gpu.queue.dispatch(std::vector(100, idle));
  EXPECT_EQ(gpu.queue.flush(), 50);
  gpu.queue.finish();
}

TEST_P(Vulkan, ASmallCallOnAnIdleDeviceStartsWithoutAWait) {
  static PFN_vkQueueSubmit working;
  static int submissions;
  Gpu& gpu = spare_gpu();
  submissions = 0;
  working = std::exchange(gpu.driver.vkQueueSubmit,
                          [](VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
                            ++submissions;
                            return working(queue, count, info, fence);
                          });
  const std::array<std::byte, vulkan::Queue::kUniformBytes> arguments{};
  const std::vector<vulkan::Dispatch> small{
      {gpu.pipelines.get(vulkan::shaders::merge_pair, {}), arguments, {}, 0, 1}};
  gpu.queue.dispatch(small);
  gpu.queue.finish();
  gpu.queue.dispatch(small);
  EXPECT_EQ(submissions, 2) << "after a wait";
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  gpu.queue.dispatch(small);
  EXPECT_EQ(submissions, 3) << "after a pause";
  gpu.queue.finish();
}

TEST_P(Vulkan, ASlotOutsideTheCacheIsReportedOnce) {
  Gpu& gpu = spare_gpu();
  const std::shared_ptr<void> memory = gpu.memory.allocate(1024);
  const auto at = [&](size_t offset) { return static_cast<char*>(memory.get()) + offset; };
  const auto reported_after = [&](int64_t slot) {
    gpu.upload(at(0), &slot, sizeof(slot));
    const PagesView pages{at(256), 16, 4, 4};
    const RowsView token{.data = at(512)};
    vulkan::append(gpu, {{pages, pages, 2, 4, 1, 4, 4}, token, token, {at(0), true}, 1});
    gpu.queue.finish();
    return gpu.take_bad_slot();
  };
  for (const int64_t slot : {0, 7, -1}) EXPECT_EQ(reported_after(slot), std::nullopt);
  for (const int64_t slot : {int64_t{8}, int64_t{-2}, int64_t{1} << 40U, (int64_t{1} << 32U) + 1,
                             (int64_t{1} << 34U) + 1, INT64_MIN}) {
    EXPECT_EQ(reported_after(slot), slot);
    EXPECT_EQ(gpu.take_bad_slot(), std::nullopt);
  }
}

TEST_P(Vulkan, ALostDeviceIsAnErrorFromThenOn) {
  Gpu& gpu = spare_gpu();
  const std::shared_ptr<void> memory = gpu.memory.allocate(4);
  int32_t value = 0;
  const PFN_vkQueueSubmit working = gpu.driver.vkQueueSubmit;
  gpu.driver.vkQueueSubmit = [](VkQueue, uint32_t, const VkSubmitInfo*, VkFence) {
    return VK_ERROR_DEVICE_LOST;
  };
  gpu.upload(memory.get(), &value, 4);
  EXPECT_SAYS(message_of<DeviceError>([&] { gpu.download(&value, memory.get(), 4); }), "the device was lost");
  gpu.driver.vkQueueSubmit = working;
  EXPECT_SAYS(message_of<DeviceError>([&] { gpu.upload(memory.get(), &value, 4); }), "the device was lost");
}

TEST_P(Vulkan, AFailedAllocationLeavesTheDeviceUsable) {
  Gpu& gpu = spare_gpu();
  const PFN_vkAllocateMemory working = gpu.driver.vkAllocateMemory;
  gpu.driver.vkAllocateMemory = [](VkDevice, const VkMemoryAllocateInfo*, const VkAllocationCallbacks*,
                                   VkDeviceMemory*) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; };
  EXPECT_SAYS(message_of<MemoryError>([&] { gpu.memory.allocate(4); }), "the device is out of memory");
  gpu.driver.vkAllocateMemory = working;
  const std::shared_ptr<void> memory = gpu.memory.allocate(4);
  int32_t value = 7;
  gpu.upload(memory.get(), &value, 4);
  value = 0;
  gpu.download(&value, memory.get(), 4);
  EXPECT_EQ(value, 7);
}

/// Counts the memory of a device, which it makes seem slow: work counts as done only once the host has
/// waited.
class SlowDevice {
 public:
  explicit SlowDevice(Gpu& gpu) {
    vulkan::Driver& driver = gpu.driver;
    real = driver;
    sizes.clear();
    allocations = live_bytes = peak_bytes = 0;
    submissions = waited_for = 0;
    is_full = false;
    driver.vkAllocateMemory = [](VkDevice device, const VkMemoryAllocateInfo* info,
                                 const VkAllocationCallbacks*, VkDeviceMemory* memory) {
      if (is_full) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
      const VkResult result = real->vkAllocateMemory(device, info, nullptr, memory);
      ++allocations;
      live_bytes += sizes[*memory] = info->allocationSize;
      peak_bytes = std::max(peak_bytes, live_bytes);
      return result;
    };
    driver.vkFreeMemory = [](VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks*) {
      live_bytes -= sizes[memory];
      real->vkFreeMemory(device, memory, nullptr);
    };
    driver.vkWaitSemaphores = [](VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
      waited_for = std::max(waited_for, *info->pValues);
      return real->vkWaitSemaphores(device, info, timeout);
    };
    driver.vkGetSemaphoreCounterValue = [](VkDevice, VkSemaphore, uint64_t* value) {
      *value = waited_for;
      return VK_SUCCESS;
    };
    driver.vkQueueSubmit = [](VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
      numbers[fence] = ++submissions;
      return real->vkQueueSubmit(queue, count, info, fence);
    };
    driver.vkWaitForFences = [](VkDevice device, uint32_t count, const VkFence* fence, VkBool32 all,
                                uint64_t timeout) {
      waited_for = std::max(waited_for, numbers.at(*fence));
      return real->vkWaitForFences(device, count, fence, all, timeout);
    };
    driver.vkGetFenceStatus = [](VkDevice device, VkFence fence) {
      return numbers.at(fence) <= waited_for ? real->vkWaitForFences(device, 1, &fence, VK_TRUE, UINT64_MAX)
                                             : VK_NOT_READY;
    };
  }

  /// One slab for arrays and one for staging stay for reuse.
  static constexpr size_t kIdleBytes = 64 * kMiB;

  static inline size_t allocations;
  static inline size_t live_bytes;
  static inline size_t peak_bytes;
  static inline uint64_t waited_for;
  static inline bool is_full;

 private:
  static inline std::optional<vulkan::Driver> real;
  static inline std::map<VkDeviceMemory, size_t> sizes;
  static inline uint64_t submissions;
  static inline std::map<VkFence, uint64_t> numbers;  // Of the submission that last had each.
};

/// Calls whose one row sees no key, so that they take no time but still write: the LSE becomes -inf.
class EmptyCalls {
 public:
  explicit EmptyCalls(Gpu& gpu) : gpu_(gpu), memory_(gpu.memory.allocate(1024)) {
    const float zero = 0;
    gpu.upload(memory_.get(), &zero, sizeof(zero));
    arguments_.result.lse = {.data = memory_.get()};
    arguments_.result.out = {.data = static_cast<char*>(memory_.get()) + 256};
  }

  [[nodiscard]] std::unique_ptr<Executor> plan(size_t workspace_bytes) const {
    const Heads heads{1, 1, 63, 63, DType::float32, DType::float32};
    std::unique_ptr<Executor> executor = vulkan::make_executor(gpu_, heads);
    executor->load({.merges = {{0, 0, 0}}, .slots = static_cast<int32_t>(workspace_bytes / 256)}, {});
    return executor;
  }
  void run(Executor& plan) const { plan.attend(arguments_, {}, nullptr); }
  [[nodiscard]] float lse() const {
    float value = kNaN;
    gpu_.download(&value, memory_.get(), sizeof(value));
    return value;
  }

 private:
  Gpu& gpu_;
  std::shared_ptr<void> memory_;
  AttendArguments arguments_;
};

TEST_P(Vulkan, QueuedOneShotCallsHoldAboutOneWorkspace) {
  Gpu& gpu = spare_gpu();
  const SlowDevice slow(gpu);
  const EmptyCalls calls(gpu);
  for (int call = 0; call < 60; ++call) calls.run(*calls.plan(100 * kMiB));
  EXPECT_EQ(SlowDevice::allocations, 3) << "two slabs and a workspace";
  EXPECT_EQ(SlowDevice::peak_bytes, SlowDevice::kIdleBytes + 100 * kMiB);
  for (size_t size = 101; size <= 110; ++size) calls.run(*calls.plan(size * kMiB));
  EXPECT_EQ(SlowDevice::peak_bytes, SlowDevice::kIdleBytes + 110 * kMiB);
  EXPECT_EQ(calls.lse(), -kInfinity);
  EXPECT_EQ(SlowDevice::live_bytes, SlowDevice::kIdleBytes);
}

TEST_P(Vulkan, PlansShareAWorkspaceUntilTheLargeOnesAreGone) {
  Gpu& gpu = spare_gpu();
  const SlowDevice slow(gpu);
  const EmptyCalls calls(gpu);
  std::vector<std::unique_ptr<Executor>> plans;
  for (const size_t size : {100, 100, 60, 100}) calls.run(*plans.emplace_back(calls.plan(size * kMiB)));
  const std::unique_ptr<Executor> small = calls.plan(kMiB);
  calls.run(*small);
  EXPECT_EQ(SlowDevice::peak_bytes, SlowDevice::kIdleBytes + 100 * kMiB);
  plans.clear();
  gpu.queue.finish();
  EXPECT_EQ(SlowDevice::live_bytes, SlowDevice::kIdleBytes);
}

TEST_P(Vulkan, ARunThatGetsNoWorkspaceWritesNothingAndKeepsNothing) {
  Gpu& gpu = spare_gpu();
  const SlowDevice slow(gpu);
  const EmptyCalls calls(gpu);
  std::unique_ptr<Executor> large = calls.plan(100 * kMiB);
  const std::unique_ptr<Executor> borrower = calls.plan(20 * kMiB);
  large = nullptr;
  SlowDevice::is_full = true;
  EXPECT_THROW(calls.run(*borrower), MemoryError);
  EXPECT_THROW(std::ignore = calls.plan(200 * kMiB), MemoryError);
  EXPECT_EQ(calls.lse(), 0);
  EXPECT_EQ(SlowDevice::live_bytes, SlowDevice::kIdleBytes);
  SlowDevice::is_full = false;
  calls.run(*borrower);
  EXPECT_EQ(calls.lse(), -kInfinity);
}

TEST_P(Vulkan, QueuedUploadsHoldBoundedStagingMemoryAndGiveItBack) {
  Gpu& gpu = spare_gpu();
  const SlowDevice slow(gpu);
  const std::vector<char> source(7 * kMiB);
  const std::shared_ptr<void> memory = gpu.memory.allocate(source.size());
  for (int upload = 0; upload < 30; ++upload) gpu.upload(memory.get(), source.data(), source.size());
  EXPECT_LE(SlowDevice::peak_bytes, SlowDevice::kIdleBytes + 64 * kMiB);
  gpu.queue.finish();
  EXPECT_EQ(SlowDevice::live_bytes, SlowDevice::kIdleBytes);
}

TEST_P(Vulkan, OnlyCallsOnAnExposedArrayWait) {
  Gpu& gpu = spare_gpu();
  const SlowDevice slow(gpu);
  std::shared_ptr<void> exposed = gpu.memory.allocate(1024);
  const std::shared_ptr<void> other = gpu.memory.allocate(1024);
  if (gpu.memory.expose_to_host(static_cast<char*>(exposed.get()) + 512) == nullptr) {
    GTEST_SKIP() << "the host cannot see this device's memory";
  }
  const auto copy_waits = [&](const void* source, void* target) {
    const uint64_t before = SlowDevice::waited_for;
    const std::array arrays{PageArrays{source, target, 16, 16}};
    const std::array copies{PageCopy{0, 1}};
    vulkan::copy_pages(gpu, {arrays, copies});
    return SlowDevice::waited_for > before;
  };
  EXPECT_FALSE(copy_waits(other.get(), other.get()));
  EXPECT_TRUE(copy_waits(exposed.get(), other.get()));
  EXPECT_TRUE(copy_waits(other.get(), exposed.get()));
  exposed = nullptr;
  const std::shared_ptr<void> successor = gpu.memory.allocate(1024);
  EXPECT_FALSE(copy_waits(successor.get(), successor.get()));
}

TEST_P(Vulkan, OnlyPrivateWritableMemoryIsImported) {
  if (physical().import_alignment == 0) GTEST_SKIP() << "the driver imports nothing";
  constexpr size_t kBytes = 1 << 20;
  Gpu& gpu = spare_gpu();
  const auto imports = [&](int sharing, int later_protection) {
    auto* host =
        static_cast<char*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0));
    EXPECT_EQ(mprotect(host + kBytes / 2, kBytes / 2, later_protection), 0);
    const bool is_imported = gpu.import_host(host, kBytes) != nullptr;
    munmap(host, kBytes);
    return is_imported;
  };
  EXPECT_FALSE(imports(MAP_PRIVATE, PROT_READ));
  EXPECT_FALSE(imports(MAP_SHARED, PROT_READ | PROT_WRITE));
  EXPECT_TRUE(imports(MAP_PRIVATE, PROT_READ | PROT_WRITE));
}

TEST_P(Vulkan, ArraysNeverOverlapHoweverTheyComeAndGo) {
  std::vector<std::pair<Buffer, Buffer>> live;
  for (int round = 0; round < 200; ++round) {
    const Buffer host = filled(
        round, {random.pick({1, 63, 5000, 300'000, 4'500'000 * (round % 20 == 0 ? 1 : 0)})}, DType::float32);
    live.emplace_back(host, copy_to(host, device));
    if (random.chance(0.8))
      live.erase(live.begin() + random.between(0, static_cast<int32_t>(live.size()) - 1));
  }
  for (const auto& [host, resident] : live) EXPECT_TRUE(host.elements() == 0 || same_bits(host, resident));
}

TEST_P(Vulkan, HostTensorsNeedTheDeviceToBeNamed) {
  // The pages are large enough to be imported, and the rest is copied.
  const Problem problem = Problem::normal(shared_prefix(512, {3, 40}, 2, 16, random), kHeads, random);
  const Problem placed = problem.on(device);
  for (const Buffer& k : {problem.k, placed.k}) {
    const Result result = problem.blank_result();
    paged_attention(problem.q, k, problem.v, problem.scenario.batch(), result.output(), {}, {}, {device});
    EXPECT_TRUE(same_bits(result.out, placed.run_paged().out));
  }
  EXPECT_THROW(paged_attention(problem.q, placed.k, placed.v, problem.scenario.batch(),
                               problem.blank_result().output()),
               ValueError);
}

}  // namespace
}  // namespace cascadekv::test

#endif
