// Conversions written from the definition of each format, apart from the library's own.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "cascadekv/tensor.h"

namespace cascadekv::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// For float16, bfloat16 and float8. Encoding rounds to nearest, ties to even. What overflows float8 is NaN.
float decode(std::uint16_t bits, DType dtype);
std::uint16_t encode(double value, DType dtype);

/// One element of any dtype.
double read_element(const void* source, DType dtype);
void write_element(void* target, DType dtype, double value);

/// Consecutive elements of a floating dtype.
void read_floats(const void* source, DType dtype, std::span<float> target);

}  // namespace cascadekv::test
