#include "support/floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace cascadekv::test {
namespace {

struct Format {
  int fraction_bits;
  int bias;
  int sign_bit;
  int first_special;  // Infinity, or NaN in a format that has none.

  [[nodiscard]] int one() const { return 1 << fraction_bits; }
  [[nodiscard]] int nan() const { return first_special | one() / 2; }
};

Format format_of(DType dtype) {
  if (dtype == DType::float8_e4m3fn) return {3, 7, 0x80, 0x7f};
  return dtype == DType::float16 ? Format{10, 15, 0x8000, 0x7c00} : Format{7, 127, 0x8000, 0x7f80};
}

double magnitude_of(int bits, Format format) {
  if (bits >= format.first_special) return bits % format.one() == 0 ? kInf : kNan;
  const int exponent = bits / format.one();
  const int significand = bits % format.one() + (exponent == 0 ? 0 : format.one());
  return std::ldexp(significand, std::max(exponent, 1) - format.bias - format.fraction_bits);
}

std::vector<float> all_values(DType dtype) {
  const Format format = format_of(dtype);
  std::vector<float> values(size_t{2} * format.sign_bit);
  for (int bits = 0; bits < format.sign_bit; ++bits) {
    values[bits] = static_cast<float>(magnitude_of(bits, format));
    values[bits + format.sign_bit] = -values[bits];
  }
  return values;
}

const float* table_for(DType dtype) {
  static const std::vector<float> float16 = all_values(DType::float16);
  static const std::vector<float> bfloat16 = all_values(DType::bfloat16);
  static const std::vector<float> float8 = all_values(DType::float8_e4m3fn);
  if (dtype == DType::float8_e4m3fn) return float8.data();
  return (dtype == DType::float16 ? float16 : bfloat16).data();
}

template <typename Bits>
void look_up(const void* source, const float* table, std::span<float> target) {
  const auto* bits = static_cast<const Bits*>(source);
  for (size_t index = 0; index < target.size(); ++index) target[index] = table[bits[index]];
}

}  // namespace

float decode(std::uint16_t bits, DType dtype) { return table_for(dtype)[bits]; }

std::uint16_t encode(double value, DType dtype) {
  const Format format = format_of(dtype);
  const int sign = std::signbit(value) ? format.sign_bit : 0;
  if (std::isnan(value)) return format.nan();
  const int exponent = std::clamp(std::ilogb(value), 1 - format.bias, format.bias + 1);
  const double significand = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  const double bits = (exponent + format.bias - 1) * format.one() + significand;
  return sign + static_cast<int>(std::min<double>(bits, format.first_special));
}

double read_element(const void* source, DType dtype) {
  switch (dtype) {
    case DType::float32: return *static_cast<const float*>(source);
    case DType::boolean: return *static_cast<const std::uint8_t*>(source);
    case DType::int32: return *static_cast<const std::int32_t*>(source);
    case DType::int64: return static_cast<double>(*static_cast<const std::int64_t*>(source));
    case DType::float8_e4m3fn: return decode(*static_cast<const std::uint8_t*>(source), dtype);
    default: return decode(*static_cast<const std::uint16_t*>(source), dtype);
  }
}

void write_element(void* target, DType dtype, double value) {
  switch (dtype) {
    case DType::float32: *static_cast<float*>(target) = static_cast<float>(value); break;
    case DType::boolean: *static_cast<std::uint8_t*>(target) = value == 0 ? 0 : 1; break;
    case DType::int32: *static_cast<std::int32_t*>(target) = static_cast<std::int32_t>(value); break;
    case DType::int64: *static_cast<std::int64_t*>(target) = static_cast<std::int64_t>(value); break;
    case DType::float8_e4m3fn: *static_cast<std::uint8_t*>(target) = encode(value, dtype); break;
    default: *static_cast<std::uint16_t*>(target) = encode(value, dtype);
  }
}

void read_floats(const void* source, DType dtype, std::span<float> target) {
  if (dtype == DType::float32) {
    std::memcpy(target.data(), source, target.size_bytes());
  } else if (dtype == DType::float8_e4m3fn) {
    look_up<std::uint8_t>(source, table_for(dtype), target);
  } else {
    look_up<std::uint16_t>(source, table_for(dtype), target);
  }
}

}  // namespace cascadekv::test
