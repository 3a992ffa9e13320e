// Rounding errors build up in a float32 running sum. So a long work item runs in stages, each of which is a
// kernel call of its own, and the stages' sums are added in float64.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "contract/common.h"

namespace cascadekv::cpu {

/// The most keys in one stage. Even if no values cancel, their sum is then within a relative 2e-5.
inline constexpr int32_t kStageKeys = 1 << 15;

/// Values weighted by 2^(logit - shift), whose weights add up to `total`.
struct WeightedSum {
  const float* values;
  float shift;
  float total;
  float scale = 1;  ///< Of the values.
};

/// The sums of one task's rows, over the stages that have run.
class StagedSums {
 public:
  explicit StagedSums(int32_t v_dim) : rounded_(v_dim) {}

  /// Returns the row's sum over all stages so far, which is valid until the next call.
  WeightedSum add(int32_t row, int32_t head, WeightedSum stage);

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
