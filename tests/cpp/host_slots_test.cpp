// append_kv with slots in host memory, against the same slots on the device.
#include <vector>

#include "support/device_test.h"

namespace cascadekv::test {
namespace {

class HostSlots : public DeviceTest {};

CASCADEKV_INSTANTIATE(Small, HostSlots, on_each_family());

TEST_P(HostSlots, StoreWhatDeviceSlotsStore) {
  constexpr int64_t kTokens = 600;  // More than one CUDA launch takes.
  std::vector<int64_t> slots(kTokens);
  for (int64_t token = 0; token < kTokens; ++token) slots[token] = token * 7 % 601 - 1;
  const Buffer before = random.normal({2, 38, 16, 2, 8}, DType::float16);
  const Buffer expected = copy_to(before, device);
  const Buffer actual = copy_to(before, device);
  const Buffer tokens = moved_to(random.normal({2, kTokens, 2, 8}, DType::float16), device);
  const auto append = [&](const Tensor& cache, const auto& places) {
    append_kv(select(cache, 0, 0), select(cache, 0, 1), select(tokens, 0, 0), select(tokens, 0, 1), places);
  };

  EXPECT_THROW(append(actual, std::span(slots).first(kTokens - 1)), ValueError);
  EXPECT_THROW(append(actual, std::vector<int64_t>(kTokens, 38 * 16)), ValueError);
  if (device.kind == DeviceKind::vulkan) {
    EXPECT_THROW(append(actual, slots), ValueError);
  } else {
    append(expected, array_of(Values(slots.begin(), slots.end()), {kTokens}, DType::int64, device));
    append(actual, slots);
    EXPECT_FALSE(same_bits(actual, before));
  }
  EXPECT_TRUE(same_bits(actual, expected));
}

}  // namespace
}  // namespace cascadekv::test
