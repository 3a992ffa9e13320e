// append_kv, against the same stores made one by one on the host.
#include <algorithm>
#include <array>

#include "support/device_test.h"
#include "support/guarded.h"

namespace cascadekv::test {
namespace {

constexpr int64_t kHeads = 3;
constexpr int64_t kPages = 4;
constexpr int64_t kPageSize = 5;
constexpr int64_t kSlots = kPages * kPageSize;

struct Form {
  const char* name;
  Layout layout;
  bool is_paged;

  [[nodiscard]] Shape shape(int64_t dim, bool is_key) const {
    if (layout == Layout::packed4) {
      return is_key ? Shape{kHeads, dim / 4, kSlots, 4} : Shape{kHeads, kSlots, dim / 4, 4};
    }
    const int64_t slots = is_paged ? kPageSize : kSlots;
    Shape shape = layout == Layout::nhd ? Shape{slots, kHeads, dim} : Shape{kHeads, slots, dim};
    if (is_paged) shape.insert(shape.begin(), kPages);
    return shape;
  }

  /// `token` is [heads, dim].
  void store(const Tensor& cache, bool is_key, int64_t slot, const Tensor& token) const {
    if (layout == Layout::packed4) {
      assign(select(cache, is_key ? 2 : 1, slot), reshaped(token, {kHeads, token.shape[1] / 4, 4}));
    } else {
      const Tensor page = is_paged ? select(cache, 0, slot / kPageSize) : cache;
      assign(select(page, layout == Layout::nhd ? 0 : 1, is_paged ? slot % kPageSize : slot), token);
    }
  }
};

constexpr std::array kForms{Form{"paged NHD", Layout::nhd, true}, Form{"paged HND", Layout::hnd, true},
                            Form{"dense NHD", Layout::nhd, false}, Form{"dense HND", Layout::hnd, false},
                            Form{"packed4", Layout::packed4, false}};

/// The scale is a power of two, so that only the rounding is inexact.
Buffer quantized(const Tensor& tokens, double scale) {
  Values values = values_of(tokens);
  for (double& value : values) value = std::clamp(value / scale, -448.0, 448.0);
  return array_of(values, shape_of(tokens), DType::float8_e4m3fn);
}

class Append : public DeviceTest {
 protected:
  void check(const Form& form, DType dtype, int64_t dim, DType slot_dtype) {
    SCOPED_TRACE(testing::Message() << form.name << ", " << name_of(dtype) << ", dim " << dim);
    const Values slots{7, -1, 0, kSlots - 1, 12, -1, 5};
    const Buffer k_cache = random.normal(form.shape(dim, true), dtype);
    const Buffer v_cache = random.normal(form.shape(dim, false), dtype);
    const Buffer packed = random.normal({std::ssize(slots), 2, kHeads, dim}, dtype);

    const Buffer k_placed = copy_to(k_cache, device);
    const Buffer v_placed = copy_to(v_cache, device);
    const Buffer tokens = moved_to(packed, device);
    append_kv(k_placed, v_placed, select(tokens, 1, 0), select(tokens, 1, 1),
              array_of(slots, {std::ssize(slots)}, slot_dtype, device), form.layout);

    for (int64_t token = 0; token < std::ssize(slots); ++token) {
      const auto slot = static_cast<int64_t>(slots[token]);
      if (slot == -1) continue;
      form.store(k_cache, true, slot, select(select(packed, 0, token), 0, 0));
      form.store(v_cache, false, slot, select(select(packed, 0, token), 0, 1));
    }
    EXPECT_TRUE(same_bits(k_placed, k_cache));
    EXPECT_TRUE(same_bits(v_placed, v_cache));
  }
};

CASCADEKV_INSTANTIATE(Small, Append, on_each_family());

TEST_P(Append, WritesItsSlotsAndSkipsMinusOne) {
  for (const Form& form : kForms) {
    check(form, DType::float16, 128, DType::int32);
    check(form, DType::bfloat16, form.layout == Layout::packed4 ? 4 : 7, DType::int64);
    check(form, DType::float32, 20, DType::int64);
  }
}

TEST_P(Append, TakesRandomStridesAndDTypes) {
  in_random_rounds([&] {
    const Form& form = kForms.at(random.between(0, kForms.size() - 1));
    const int64_t dim = random.pick({form.layout == Layout::packed4 ? 4 : 7, 20, 64, 128});
    const DType dtype = random.pick({DType::float16, DType::bfloat16, DType::float32, DType::float8_e4m3fn});
    const bool quantizes = dtype != DType::float8_e4m3fn && random.chance(0.3);
    const double scale = random.pick({0x1p-8, 1.0, 4.0});
    std::vector<int32_t> order = random.permutation(kSlots + 1);
    std::ranges::replace(order, kSlots, -1);
    const Values slots(order.begin(), order.begin() + random.between(1, kSlots));

    Stage stage(device, random);
    std::vector<Buffer> expected;
    std::vector<Tensor> caches;
    std::vector<Tensor> tokens;
    for (const bool is_key : {true, false}) {
      const Buffer fresh = random.normal({std::ssize(slots), kHeads, dim}, dtype);
      const Buffer stored = quantizes ? quantized(fresh, scale) : fresh;
      const Buffer& cache = expected.emplace_back(random.normal(form.shape(dim, is_key), stored.dtype));
      caches.push_back(stage.place(cache));
      tokens.push_back(stage.place(fresh));
      for (int64_t token = 0; token < std::ssize(slots); ++token) {
        if (order[token] >= 0) form.store(cache, is_key, order[token], select(stored, 0, token));
      }
    }
    const DType slot_dtype = random.pick({DType::int32, DType::int64});
    append_kv(caches[0], caches[1], tokens[0], tokens[1],
              stage.place(array_of(slots, {std::ssize(slots)}, slot_dtype)), form.layout, stage.placement(),
              quantizes ? CacheScales{scale, scale} : CacheScales{});
    EXPECT_TRUE(same_bits(caches[0], expected[0]) && same_bits(caches[1], expected[1]));
    EXPECT_TRUE(stage.has_intact_guards());
  });
}

TEST_P(Append, ReportsASlotOutsideTheCacheOnceAndStoresNothingThere) {
  const Buffer before = random.normal({2, kPages + 2, kPageSize, kHeads, 8}, DType::float16);
  const Buffer pools = copy_to(before, device);
  const Buffer token = filled(1, {1, kHeads, 8}, DType::float16, device);
  const auto cache = [&](int side) { return select(pools, 0, side).slice(0, 1, kPages + 1); };
  for (const double slot : {-2.0, -9.0, double{kSlots}, 0x1p32 + 3}) {
    const Buffer slots = filled(slot, {1}, DType::int64, device);
    const auto append_and_wait = [&] {
      append_kv(cache(0), cache(1), token, token, slots);
      synchronize(device);
    };
    EXPECT_THROW(append_and_wait(), ValueError);
    synchronize(device);
  }
  EXPECT_TRUE(same_bits(pools, before));
}

TEST_P(Append, RefusedCallsWriteNothing) {
  const Buffer before = random.normal({kPages, kPageSize, kHeads, 8}, DType::float16);
  const Buffer keys = copy_to(before, device);
  const Buffer values = copy_to(before, device);
  const Buffer token = filled(1, {1, kHeads, 8}, DType::float16, device);
  const Buffer slot = filled(0, {1}, DType::int32, device);
  EXPECT_THROW(append_kv(keys, read_only(values), token, token, slot), ValueError);
  EXPECT_THROW(append_kv(keys, values, token, token.slice(1, 0, 2), slot), ValueError);
  EXPECT_THROW(append_kv(keys, values, token, token, filled(0, {2}, DType::int32, device)), ValueError);
  EXPECT_THROW(append_kv(keys, values, token, filled(1, {1, kHeads, 8}, DType::float32, device), slot),
               TypeError);
  EXPECT_THROW(append_kv(keys, values, token, token, filled(0, {1}, DType::float32, device)), TypeError);
  EXPECT_TRUE(same_bits(keys, before));
  EXPECT_TRUE(same_bits(values, before));
}

}  // namespace
}  // namespace cascadekv::test
