// The CPU back end's scalar conversions, over every value and every rounding boundary.
#include "backends/cpu/elements.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/floats.h"

namespace cascadekv::test {
namespace {

constexpr int kPatterns = 1 << 16;

class Elements : public testing::TestWithParam<DType> {
 protected:
  static float widen(std::uint16_t bits) { return cpu::load_float(&bits, GetParam(), 0); }

  static std::uint16_t narrow(float value) {
    cpu::Float16 half{};
    cpu::BFloat16 brain{};
    cpu::store(&half, value);
    cpu::store(&brain, value);
    return GetParam() == DType::float16 ? half.bits : brain.bits;
  }
};

INSTANTIATE_TEST_SUITE_P(Scalar, Elements, testing::Values(DType::float16, DType::bfloat16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(Elements, EveryValueWidensExactlyAndComesBack) {
  for (int bits = 0; bits < kPatterns; ++bits) {
    const float value = decode(bits, GetParam());
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(widen(bits))) << bits;
    } else {
      ASSERT_EQ(std::bit_cast<std::uint32_t>(widen(bits)), std::bit_cast<std::uint32_t>(value)) << bits;
      ASSERT_EQ(narrow(value), bits);
    }
  }
}

TEST_P(Elements, RoundsToNearestAndTiesToEven) {
  for (int bits = 0; bits < kPatterns; ++bits) {
    const double lower = decode(bits, GetParam());
    if (!std::isfinite(lower)) continue;
    double upper = decode(bits + 1, GetParam());
    if (std::isinf(upper)) upper = 2 * lower - decode(bits - 1, GetParam());  // Where overflow begins.
    const auto middle = static_cast<float>((lower + upper) / 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 2 * middle)), bits + 1);
    ASSERT_EQ(encode(middle, GetParam()), narrow(middle));
  }
}

TEST_P(Elements, ExtremesKeepTheirKind) {
  EXPECT_EQ(widen(narrow(std::numeric_limits<float>::max())), kInfinity);
  EXPECT_EQ(widen(narrow(std::numeric_limits<float>::lowest())), -kInfinity);
  EXPECT_EQ(narrow(-std::numeric_limits<float>::denorm_min()), 0x8000);
  // Truncating the first NaN would give infinity, and rounding the others would give zero.
  for (const std::uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(bits))))) << bits;
  }
}

float widen_float8(int bits) { return cpu::to_float(cpu::Float8{static_cast<std::uint8_t>(bits)}); }

int narrow_float8(float value) {
  cpu::Float8 stored{};
  cpu::store(&stored, value);
  return stored.bits;
}

TEST(Float8, EveryValueWidensExactlyAndTiesGoToEven) {
  for (int bits = 0; bits < 0x7f; ++bits) {
    const auto mantissa = static_cast<float>(bits % 8);
    const float value = bits < 8 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, bits / 8 - 10);
    ASSERT_EQ(widen_float8(bits), value);
    ASSERT_EQ(widen_float8(0x80 + bits), -value);
    ASSERT_EQ(narrow_float8(-value), 0x80 + bits);
    if (bits == 0) continue;
    const float middle = (widen_float8(bits - 1) + value) / 2;
    ASSERT_EQ(narrow_float8(std::nextafter(middle, 0.0F)), bits - 1);
    ASSERT_EQ(narrow_float8(middle), bits - bits % 2);
    ASSERT_EQ(narrow_float8(std::nextafter(middle, value)), bits);
  }
}

TEST(Float8, SaturatesAndKeepsNaN) {
  for (const float large : {449.0F, 480.0F, kInfinity}) {
    EXPECT_EQ(widen_float8(narrow_float8(large)), 448);
    EXPECT_EQ(widen_float8(narrow_float8(-large)), -448);
  }
  EXPECT_TRUE(std::isnan(widen_float8(narrow_float8(kNaN))));
  EXPECT_TRUE(std::isnan(widen_float8(narrow_float8(-kNaN))));
}

}  // namespace
}  // namespace cascadekv::test
