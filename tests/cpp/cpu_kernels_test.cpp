// Each vector layer's conversions against the scalar ones.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/elements.h"
#include "backends/cpu/executor.h"
#include "backends/cpu/kernels.h"

namespace cascadekv::test {
namespace {

constexpr int kPatterns = 1 << 16;

bool is_same_value(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

template <typename Element>
void check_widening(const cpu::Kernels& kernels, DType dtype) {
  std::vector<Element> stored(kPatterns);
  for (int bits = 0; bits < kPatterns; ++bits) stored[bits].bits = bits;
  std::vector<float> widened(kPatterns);
  kernels.accumulate(widened.data(), stored.data(), dtype, 1, kPatterns);
  for (int bits = 0; bits < kPatterns; ++bits) {
    ASSERT_PRED2(is_same_value, widened[bits], cpu::to_float(stored[bits])) << bits;
  }
}

template <typename Element>
void check_narrowing(const cpu::Kernels& kernels, DType dtype) {
  // These low halves lie on and next to the ties of both types.
  for (const std::uint32_t low : {0x0000, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff}) {
    std::vector<float> values(kPatterns);
    for (std::uint32_t high = 0; high < kPatterns; ++high)
      values[high] = std::bit_cast<float>(high << 16U | low);
    std::vector<Element> stored(kPatterns);
    kernels.narrow(stored.data(), dtype, values.data(), 1, kPatterns);
    for (int high = 0; high < kPatterns; ++high) {
      Element expected{};
      cpu::store(&expected, values[high]);
      ASSERT_PRED2(is_same_value, cpu::to_float(stored[high]), cpu::to_float(expected)) << values[high];
    }
  }
}

class VectorLayer : public testing::TestWithParam<const cpu::Kernels*> {};

INSTANTIATE_TEST_SUITE_P(Usable, VectorLayer, testing::ValuesIn(cpu::usable_kernels()),
                         [](const auto& test) { return "cpu_" + std::string(test.param->name); });

TEST_P(VectorLayer, WidensEveryValue) {
  check_widening<cpu::Float16>(*GetParam(), DType::float16);
  check_widening<cpu::BFloat16>(*GetParam(), DType::bfloat16);
}

TEST_P(VectorLayer, RoundsLikeTheScalarStore) {
  check_narrowing<cpu::Float16>(*GetParam(), DType::float16);
  check_narrowing<cpu::BFloat16>(*GetParam(), DType::bfloat16);
}

TEST_P(VectorLayer, QuantizesLikeTheScalarStore) {
  for (const std::uint32_t low : {0x0000, 0x0001, 0xffff}) {
    std::vector<float> values(kPatterns);
    for (std::uint32_t high = 0; high < kPatterns; ++high)
      values[high] = std::bit_cast<float>(high << 16U | low);
    std::vector<cpu::Float8> stored(kPatterns);
    GetParam()->quantize(stored.data(), values.data(), DType::float32, 0.25F, kPatterns);
    for (int high = 0; high < kPatterns; ++high) {
      cpu::Float8 expected{};
      cpu::store(&expected, values[high] * 4);
      ASSERT_EQ(stored[high].bits, expected.bits) << values[high];
    }
  }
}

TEST_P(VectorLayer, AttendsToEveryFloat8Value) {
  constexpr int kCodes = 256;
  std::vector<cpu::Float8> keys(kCodes);
  std::vector<cpu::Float8> values(kCodes);
  for (int bits = 0; bits < kCodes; ++bits) values[bits].bits = bits;
  const CacheView cache{{keys.data()}, {values.data()}, 1, 1, 1, kCodes, kCodes, DType::float8_e4m3fn};
  for (const int32_t heads : {1, 40}) {  // For the streaming kernel and for the wide one.
    std::vector<cpu::BFloat16> query(kCodes);
    std::vector<float> out(heads * kCodes);
    AttendArguments arguments;
    arguments.q = {.data = query.data(), .dtype = DType::bfloat16};
    arguments.cache = cache;
    arguments.result.out = {.data = out.data(), .head_stride = kCodes};
    const Heads shape{heads, 1, kCodes, kCodes, DType::bfloat16, cache.dtype};
    const auto executor = cpu::make_executor(*GetParam(), shape);
    executor->load({.items = {{0, 1, 0, 0, 1, 0, 0, 1}},
                    .queries = {{0, 0, 1, 1, TileQuery::kFinal, 0, 0}},
                    .pages = {0},
                    .merges = {},
                    .short_items = {},
                    .slicing = {shape, cpu::kMaxTileRows}},
                   {});
    executor->attend(arguments, {}, nullptr);
    for (size_t index = 0; index < out.size(); ++index) {
      ASSERT_PRED2(is_same_value, out[index], cpu::to_float(values[index % kCodes])) << index;
    }
  }
}

}  // namespace
}  // namespace cascadekv::test
