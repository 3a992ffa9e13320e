// The optional parts of a tensor-core kernel. A variant is compiled with only those that it serves.
#pragma once

#include <cstdint>

#include "contract/arguments.h"

namespace cascadekv::cuda {

enum class Features : std::uint8_t {
  none = 0,
  scales = 1,  ///< A float8 cache's scales, and a softmax scale that is not foldable.
  softcap = 2,
  alibi = 4,
  mask = 8,    ///< A boolean mask.
  bias = 16,   ///< An additive one.
  carry = 32,  ///< Work items of more than one span of keys: see carry.cuh.
  all = 63,
};

constexpr Features operator|(Features first, Features second) {
  return static_cast<Features>(static_cast<unsigned>(first) | static_cast<unsigned>(second));
}

constexpr bool includes(Features features, Features wanted) {
  return (static_cast<unsigned>(wanted) & ~static_cast<unsigned>(features)) == 0;
}

/// Whether a softmax scale can be applied last, inside the exponent: exp2(scale * log2(e) * q.k + offset).
/// It must keep the order of the scores, and must not overflow or underflow when multiplied by log2(e).
constexpr bool is_foldable(float scale) { return scale >= 0x1p-100F && scale <= 0x1p100F; }

/// What the arguments need. Whether the carry is needed depends on the schedule instead.
inline Features features_of(const AttendArguments& arguments) {
  const auto when = [](bool is_needed, Features feature) { return is_needed ? feature : Features::none; };
  const bool is_float8 = arguments.cache.dtype == DType::float8_e4m3fn;
  const Features mask = arguments.mask.dtype == DType::boolean ? Features::mask : Features::bias;
  return when(is_float8 || !is_foldable(arguments.scale), Features::scales) |
         when(arguments.softcap != 0, Features::softcap) | when(arguments.mask.data != nullptr, mask) |
         when(arguments.alibi_slopes != nullptr, Features::alibi);
}

}  // namespace cascadekv::cuda
