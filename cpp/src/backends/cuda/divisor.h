// Division by a number that a whole launch shares, as one multiplication.
#pragma once

#include <bit>

#include "contract/common.h"

namespace cascadekv::cuda {

class Divisor {
 public:
  Divisor() = default;
  /// `value` is positive. Its inverse is rounded up, by too little to change any quotient.
  explicit Divisor(int32_t value)
      : value_(value),
        shift_(31 + static_cast<int32_t>(std::bit_width<std::uint32_t>(value - 1))),
        inverse_(static_cast<std::uint32_t>(ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, value))) {}

  /// `dividend` is not negative.
  [[nodiscard]] CASCADEKV_HOST_DEVICE Division divide(int32_t dividend) const {
    const auto quotient =
        static_cast<int32_t>(std::uint64_t{inverse_} * static_cast<std::uint32_t>(dividend) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int32_t value_ = 1;
  int32_t shift_ = 0;
  std::uint32_t inverse_ = 1;
};

}  // namespace cascadekv::cuda
