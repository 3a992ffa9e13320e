// The overlap tests, against the sets of bytes that small views really hold.
#include "api/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "support/random.h"

namespace cascadekv::test {
namespace {

/// With repeats, in order.
std::vector<const char*> bytes_of(const Tensor& tensor) {
  std::vector<const char*> bytes;
  if (tensor.rank == 0) {
    for (int byte = 0; byte < size_of(tensor.dtype); ++byte) bytes.push_back(address(tensor, {}) + byte);
    return bytes;
  }
  for (int64_t index = 0; index < tensor.shape[0]; ++index) {
    const std::vector<const char*> part = bytes_of(select(tensor, 0, index));
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  std::ranges::sort(bytes);
  return bytes;
}

Tensor draw_view(char* middle, Random& random) {
  Tensor view{.dtype = random.pick({DType::boolean, DType::float16, DType::float32}),
              .rank = random.between(0, 4)};
  view.data = middle + int64_t{random.between(-30, 30)} * size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = random.between(1, 4);
    view.strides[axis] = random.between(-10, random.pick({4, 40}));
  }
  return view;
}

TEST(Overlap, IsExactForSmallViewsWithAnyStrides) {
  Random random("overlap");
  std::array<char, 8192> memory{};
  int overlapping = 0;
  for (int round = 0; round < 20'000; ++round) {
    const Tensor first = draw_view(&memory[4096], random);
    const Tensor second = draw_view(&memory[4096], random);
    const std::vector<const char*> bytes = bytes_of(first);
    const auto is_in_first = [&](const char* byte) { return std::ranges::binary_search(bytes, byte); };
    const bool has_common_byte = std::ranges::any_of(bytes_of(second), is_in_first);
    ASSERT_EQ(overlap(first, second), has_common_byte) << "round " << round;
    ASSERT_EQ(overlaps_itself(first), std::ranges::adjacent_find(bytes) != bytes.end()) << "round " << round;
    overlapping += has_common_byte ? 1 : 0;
  }
  EXPECT_GT(overlapping, 2000);
}

TEST(Overlap, TellsApartTheInterleavedPartsOfAHugeArray) {
  char origin = 0;
  const Tensor pool = Tensor::contiguous(&origin, DType::float16, {1'000'003, 14, 17, 9, 130});
  for (int axis = 0; axis < pool.rank; ++axis) {
    const Tensor trimmed = pool.slice((axis + 1) % pool.rank, 1, 8);
    const Tensor low = pool.slice(axis, 0, 4);
    EXPECT_FALSE(overlap(low, trimmed.slice(axis, 4, 9))) << "axis " << axis;
    EXPECT_TRUE(overlap(low, trimmed.slice(axis, 3, 9))) << "axis " << axis;
    EXPECT_FALSE(overlaps_itself(transposed(trimmed, 0, axis)));
  }
}

}  // namespace
}  // namespace cascadekv::test
