// The narrow floating types, and their scalar conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "contract/arguments.h"

namespace cascadekv::cpu {

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

/// e4m3fn: it has no infinity, and all ones in exponent and mantissa are NaN.
struct Float8 {
  std::uint8_t bits;
};

inline constexpr float kLargestFloat8 = 448;

inline float to_float(float value) { return value; }

inline float to_float(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value.bits} << 16U); }

inline float to_float(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  std::uint32_t bits = (magnitude << 13U) + ((127U - 15U) << 23U);
  if (magnitude >= 0x7c00U) bits |= 0x7f800000U;
  if (magnitude < 0x0400U) bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

/// Turns the sign-extended bits of a float8 x into the float16 bits of x / 256, for one value or a vector.
/// The shift leaves a copy of the sign in bit 14, the exponent's top bit, which must be 0 for a number and 1
/// for NaN. Adding 0x80 carries into bit 14 only for NaN, so the XOR gives both.
template <typename Halves>
[[gnu::always_inline]] inline void float8_to_float16(Halves& bits) {
  bits <<= 7;
  bits ^= (bits + 0x80) & 0x4000;
}

/// A vector load gives the stored value divided by this. Kernels multiply their scales by it.
template <typename Element>
inline constexpr float kLoadDivisor = std::is_same_v<Element, Float8> ? 256 : 1;

inline float to_float(Float8 value) {
  auto bits = static_cast<std::uint16_t>(value.bits < 0x80 ? value.bits : value.bits | 0xff00U);
  float8_to_float16(bits);
  return to_float(Float16{bits}) * kLoadDivisor<Float8>;
}

/// Stores round to nearest, ties to even.
inline void store(float* target, float value) { *target = value; }

inline void store(BFloat16* target, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  target->bits = is_nan ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

inline void store(Float16* target, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t half = 0;
  if (magnitude >= 0x47800000U) {
    half = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < 0x38800000U) {
    // Near 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    half = (magnitude - ((127U - 15U) << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
  }
  target->bits = (bits >> 16U & 0x8000U) | half;
}

/// Saturates, because the type has no infinity.
inline void store(Float8* target, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = std::min(bits & 0x7fffffffU, std::bit_cast<std::uint32_t>(kLargestFloat8));
  std::uint32_t code = (magnitude - ((127U - 7U) << 23U) + 0x7ffffU + (magnitude >> 20U & 1U)) >> 20U;
  // Near 2^14, float32 has the spacing of float8's subnormals.
  if (magnitude < 0x3c800000U) code = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F);
  if ((bits & 0x7fffffffU) > 0x7f800000U) code = 0x7fU;
  target->bits = (bits >> 24U & 0x80U) | (code & 0x7fU);
}

/// Element `index` of an array of any floating dtype.
inline float load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::float16: return to_float(static_cast<const Float16*>(data)[index]);
    case DType::bfloat16: return to_float(static_cast<const BFloat16*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

inline char* address(void* data, DType dtype, int64_t offset) {
  return static_cast<char*>(data) + offset * size_of(dtype);
}

inline char* row_address(const RowsView& view, int32_t row, int32_t head) {
  return address(view.data, view.dtype, view.offset(row, head));
}

inline float& lse_at(const RowsView& view, int32_t row, int32_t head) {
  return static_cast<float*>(view.data)[view.offset(row, head)];
}

}  // namespace cascadekv::cpu
