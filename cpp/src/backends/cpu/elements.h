// The 16-bit floating types, and their scalar conversions.
#pragma once

#include <bit>
#include <cstdint>

#include "contract/arguments.h"

namespace cascadekv::cpu {

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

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
    // Beside 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    half = (magnitude - ((127U - 15U) << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
  }
  target->bits = (bits >> 16U & 0x8000U) | half;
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
