// The parts of the Backend contract that the public API covers only in part, on the CPU and on Vulkan.
#include <cmath>
#include <cstring>

#include "api/registry.h"
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

class BackendContract : public DeviceTest {
 protected:
  /// Device memory, and on the host what it should hold.
  struct Pool {
    std::vector<char> expected;
    std::shared_ptr<void> memory;

    [[nodiscard]] char* at(int64_t offset) const { return static_cast<char*>(memory.get()) + offset; }
  };

  [[nodiscard]] Backend& backend() const { return backend_for(device); }

  Pool random_pool(int64_t bytes) {
    Pool pool{std::vector<char>(bytes), backend().allocate(bytes)};
    for (char& byte : pool.expected) byte = static_cast<char>(random.between(0, 255));
    backend().copy(pool.memory.get(), pool.expected.data(), bytes);
    return pool;
  }

  [[nodiscard]] bool is_as_expected(const Pool& pool) const {
    std::vector<char> actual(pool.expected.size());
    backend().copy_to_host(actual.data(), pool.memory.get(), actual.size());
    return actual == pool.expected;
  }
};

std::vector<Case> off_cuda() {
  std::vector<Case> cases = on_each_family();
  std::erase_if(cases, [](const Case& test) { return test.device == "cuda"; });
  return cases;
}

CASCADEKV_INSTANTIATE(Small, BackendContract, off_cuda());

TEST_P(BackendContract, CopiesPagesOfAnySizeAndAlignmentAndNothingElse) {
  struct Paging {
    int64_t start;
    int64_t stride;
    int64_t bytes;
  };
  const std::vector<PageCopy> copies{{0, 5}, {0, 1}, {6, 2}, {3, 7}};
  std::vector<Pool> pools;
  std::vector<PageArrays> arrays;
  for (const auto [start, stride, bytes] :
       {Paging{0, 4096, 4096}, {16, 100'000, 70'000}, {4, 44, 36}, {1, 20'001, 19'999}, {0, 1, 1}}) {
    Pool& pool = pools.emplace_back(random_pool(start + 9 * stride));
    arrays.push_back({pool.at(start), pool.at(start), stride, bytes});
    char* pages = &pool.expected[start];
    for (const PageCopy copy : copies) {
      std::memcpy(pages + copy.target * stride, pages + copy.source * stride, bytes);
    }
  }
  backend().copy_pages({arrays, copies}, {});
  for (const Pool& pool : pools) EXPECT_TRUE(is_as_expected(pool)) << pool.expected.size();
}

TEST_P(BackendContract, MovesAPoolAsOnePage) {
  constexpr int64_t kBytes = 3'000'002;
  const Pool source = random_pool(kBytes);
  Pool target = random_pool(kBytes + 100);
  std::ranges::copy(source.expected, target.expected.begin());
  const std::vector<PageArrays> arrays{{source.at(0), target.at(0), 0, kBytes}};
  const std::vector<PageCopy> copies{{0, 0}};
  backend().copy_pages({arrays, copies}, {});
  EXPECT_TRUE(is_as_expected(target));
  EXPECT_TRUE(is_as_expected(source));
}

TEST_P(BackendContract, AnExecutorNamesItsFamily) {
  const auto executor = backend().create_executor({8, 2, 64, 64, DType::float16, DType::float16});
  EXPECT_EQ(executor->kernel(), GetParam().family);
}

}  // namespace
}  // namespace cascadekv::test
