// Seeded choices, and arrays cut from one pool of normal values.
#pragma once

#include <string_view>
#include <vector>

#include "support/arrays.h"

namespace cascadekv::test {

class Random {
 public:
  explicit Random(std::string_view seed);

  /// Both ends are included.
  int32_t between(int32_t lowest, int32_t highest);
  double uniform(double lowest, double highest);
  bool chance(double probability) { return uniform(0, 1) < probability; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int32_t>(choices.size()) - 1)];
  }
  /// 0 to count - 1, shuffled.
  std::vector<int32_t> permutation(int32_t count);

  /// Unit-normal values on the host, at the speed of memcpy.
  Buffer normal(const Shape& shape, DType dtype);
  /// A boolean or additive mask that hides 30% of the keys.
  Buffer mask(const Shape& shape, DType dtype);

 private:
  std::uint64_t next();

  std::uint64_t state_ = 0;
};

}  // namespace cascadekv::test
