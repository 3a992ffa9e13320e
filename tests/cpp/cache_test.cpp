// KVCache from C++. The Python tests hold its rules at length.
#include <vector>

#include "support/device_test.h"

namespace cascadekv::test {
namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kDim = 7;

class Cache : public DeviceTest {
 protected:
  /// Appends one token whose values all equal `value` to each sequence. With zero queries, each result is the
  /// mean of its sequence's values.
  Values append_and_average(KVCache& cache, const std::vector<Sequence*>& sequences, const Values& values) {
    const int64_t rows = std::ssize(values);
    Values elements;
    for (const double value : values) elements.insert(elements.end(), kHeads * kDim, value);
    const Buffer v = array_of(elements, {rows, kHeads, kDim}, DType::float32, device);
    const Buffer zeros = filled(0, {rows, kHeads, kDim}, DType::float32, device);
    const Buffer out = filled(-1, {rows, kHeads, kDim}, DType::float32, device);
    Step step = cache.extend(sequences, std::vector<int32_t>(rows, 1));
    for (int layer = 0; layer < 3; ++layer) step.attend(layer, zeros, zeros, v, {out});
    return values_of(select(select(out, 2, kDim - 1), 1, kHeads - 1));
  }

  static CacheOptions options() {
    return {.layers = 3, .kv_heads = kHeads, .head_dim = kDim, .dtype = DType::float32, .page_size = 3};
  }
};

CASCADEKV_INSTANTIATE(Small, Cache, on_each_family());

TEST_P(Cache, ForksCopyTheirLastPageAndFreeThemselves) {
  KVCache cache(options(), device);
  Sequence root = cache.create();
  EXPECT_EQ(append_and_average(cache, {&root}, {2}), Values{2});
  {
    std::vector<Sequence> forks = cache.fork(root, 2);
    EXPECT_EQ(append_and_average(cache, {&forks.front(), &forks.back()}, {4, 8}), (Values{3, 5}));
    EXPECT_EQ(cache.pages().used, 3);
  }
  EXPECT_EQ(cache.pages().used, 1);
  EXPECT_EQ(append_and_average(cache, {&root}, {6}), Values{4});
  cache.free(root);
  EXPECT_EQ(cache.pages().allocated, 0);
  EXPECT_THROW(cache.free(root), ValueError);
}

TEST_P(Cache, TakesACudaPoolFromTheAllocatorAndSurvivesItsFailure) {
  struct Limited final : Allocator {
    std::shared_ptr<void> allocate(std::size_t bytes, Device place, Stream /*stream*/) override {
      if (held + bytes > 5000) throw DeviceMemoryError("over the limit");
      held += bytes;
      const Array array({static_cast<int64_t>(bytes)}, DType::boolean, place);
      return {array.tensor().data, [this, array, bytes](void* /*data*/) { held -= bytes; }};
    }
    std::size_t held = 0;
  };
  const auto allocator = std::make_shared<Limited>();
  CacheOptions limited = options();
  limited.allocator = allocator;
  KVCache cache(limited, device);
  Sequence sequence = cache.create();
  append_and_average(cache, {&sequence}, {2});
  const std::size_t held = allocator->held;
  EXPECT_EQ(held > 0, device.kind == DeviceKind::cuda);
  if (device.kind == DeviceKind::cuda) {
    EXPECT_THROW(cache.reserve(8), MemoryError);
    EXPECT_EQ(allocator->held, held);
  }
  EXPECT_EQ(append_and_average(cache, {&sequence}, {4}), Values{3});
}

}  // namespace
}  // namespace cascadekv::test
