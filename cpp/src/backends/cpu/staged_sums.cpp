#include "backends/cpu/staged_sums.h"

#include <algorithm>
#include <cmath>

namespace cascadekv::cpu {

WeightedSum StagedSums::add(int32_t row, int32_t head, WeightedSum stage) {
  Sum& sum = sums_[{row, head}];
  sum.values.resize(rounded_.size());
  if (stage.total != 0) {  // Otherwise the row sees no key of this stage, whose shift then means nothing.
    if (sum.total == 0) sum.shift = stage.shift;
    const float shift = std::max(sum.shift, stage.shift);
    const double old_factor = std::exp2(double{sum.shift} - shift);
    const double new_factor = std::exp2(double{stage.shift} - shift);
    for (size_t channel = 0; channel < sum.values.size(); ++channel) {
      sum.values[channel] = sum.values[channel] * old_factor + stage.values[channel] * new_factor;
    }
    sum.total = sum.total * old_factor + stage.total * new_factor;
    sum.shift = shift;
  }
  std::ranges::copy(sum.values, rounded_.begin());
  return {rounded_.data(), sum.shift, static_cast<float>(sum.total), stage.scale};
}

}  // namespace cascadekv::cpu
