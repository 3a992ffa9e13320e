// Rounding errors build up in a float32 running sum. So a long work item runs in passes, each of which is a
// kernel call of its own, and their sums are added in float64.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "contract/common.h"

namespace cascadekv::cpu {

/// The most keys in one pass. Even if no values cancel, their sum is then within a relative 2e-5.
inline constexpr int32_t kKeysPerPass = 1 << 15;

/// Values weighted by e^(logit - shift), whose weights add up to `total`. Shifts and LSEs are natural
/// logarithms on the CPU, because a finite logit can overflow in base 2.
struct WeightedSum {
  const float* values;
  float shift;
  float total;
  double scale = 1;  ///< Of the values.
};

/// The sums of one task's rows, over the passes that have run.
class PassSums {
 public:
  explicit PassSums(int32_t v_dim) : rounded_(v_dim) {}

  /// Returns the row's sum over all passes so far, which is valid until the next call.
  WeightedSum add(int32_t row, int32_t head, WeightedSum pass);

 private:
  struct Sum {
    std::vector<double> values;
    float shift = 0;
    double total = 0;
  };

  std::map<std::pair<int32_t, int32_t>, Sum> sums_;  // By row and head.
  std::vector<float> rounded_;
};

}  // namespace cascadekv::cpu
