#include "support/floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace cascadekv::test {
namespace {

constexpr int kSignBit = 0x8000;

struct Format {
  int fraction_bits;
  int bias;

  [[nodiscard]] int one() const { return 1 << fraction_bits; }
  [[nodiscard]] int infinity() const { return (2 * bias + 1) * one(); }
};

Format format_of(DType dtype) { return dtype == DType::float16 ? Format{10, 15} : Format{7, 127}; }

double magnitude_of(int bits, Format format) {
  if (bits >= format.infinity()) return bits == format.infinity() ? kInf : kNan;
  const int exponent = bits / format.one();
  const int significand = bits % format.one() + (exponent == 0 ? 0 : format.one());
  return std::ldexp(significand, std::max(exponent, 1) - format.bias - format.fraction_bits);
}

std::vector<float> all_values(DType dtype) {
  std::vector<float> values(size_t{2} * kSignBit);
  for (int bits = 0; bits < kSignBit; ++bits) {
    values[bits] = static_cast<float>(magnitude_of(bits, format_of(dtype)));
    values[bits + kSignBit] = -values[bits];
  }
  return values;
}

const float* table_for(DType dtype) {
  static const std::vector<float> float16 = all_values(DType::float16);
  static const std::vector<float> bfloat16 = all_values(DType::bfloat16);
  return (dtype == DType::float16 ? float16 : bfloat16).data();
}

}  // namespace

float decode(std::uint16_t bits, DType dtype) { return table_for(dtype)[bits]; }

std::uint16_t encode(double value, DType dtype) {
  const Format format = format_of(dtype);
  const int sign = std::signbit(value) ? kSignBit : 0;
  if (std::isnan(value)) return format.infinity() + format.one() / 2;
  const int exponent = std::clamp(std::ilogb(value), 1 - format.bias, format.bias);
  const double significand = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  const double bits = (exponent + format.bias - 1) * format.one() + significand;
  return sign + static_cast<int>(std::min<double>(bits, format.infinity()));
}

double read_element(const void* source, DType dtype) {
  switch (dtype) {
    case DType::float32: return *static_cast<const float*>(source);
    case DType::boolean: return *static_cast<const std::uint8_t*>(source);
    case DType::int32: return *static_cast<const std::int32_t*>(source);
    case DType::int64: return static_cast<double>(*static_cast<const std::int64_t*>(source));
    default: return decode(*static_cast<const std::uint16_t*>(source), dtype);
  }
}

void write_element(void* target, DType dtype, double value) {
  switch (dtype) {
    case DType::float32: *static_cast<float*>(target) = static_cast<float>(value); break;
    case DType::boolean: *static_cast<std::uint8_t*>(target) = value == 0 ? 0 : 1; break;
    case DType::int32: *static_cast<std::int32_t*>(target) = static_cast<std::int32_t>(value); break;
    case DType::int64: *static_cast<std::int64_t*>(target) = static_cast<std::int64_t>(value); break;
    default: *static_cast<std::uint16_t*>(target) = encode(value, dtype);
  }
}

void read_floats(const void* source, DType dtype, std::span<float> target) {
  if (dtype == DType::float32) {
    std::memcpy(target.data(), source, target.size_bytes());
    return;
  }
  const float* table = table_for(dtype);
  const auto* bits = static_cast<const std::uint16_t*>(source);
  for (size_t index = 0; index < target.size(); ++index) target[index] = table[bits[index]];
}

}  // namespace cascadekv::test
