// Constants and arithmetic that host and device code share.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define CASCADEKV_HOST_DEVICE __host__ __device__
#else
#define CASCADEKV_HOST_DEVICE
#endif

namespace cascadekv {

using std::int32_t;
using std::int64_t;

inline constexpr int kMaxQkDim = 576;
inline constexpr int kMaxVDim = 512;
/// The limit on every axis but a cache's pages and a mask's columns, on a request's tokens, and on a plan's
/// rows, tasks and partial states. The sum of two such counts fits in 32 bits.
inline constexpr int32_t kMaxCount = (1 << 30) - 1;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

/// An additive mask at or below this hides its key.
inline constexpr float kHiddenBias = -1e38F;

struct Division {
  int32_t quotient;
  int32_t remainder;
};

/// Of numbers that are not negative, which takes a GPU far less code.
CASCADEKV_HOST_DEVICE constexpr Division divide(int32_t value, int32_t divisor) {
  const auto quotient =
      static_cast<int32_t>(static_cast<std::uint32_t>(value) / static_cast<std::uint32_t>(divisor));
  return {quotient, value - quotient * divisor};
}

template <typename Int>
CASCADEKV_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Int>
CASCADEKV_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace cascadekv
