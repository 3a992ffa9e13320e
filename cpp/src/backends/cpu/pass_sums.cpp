#include "backends/cpu/pass_sums.h"

#include <algorithm>
#include <cmath>

namespace cascadekv::cpu {

WeightedSum PassSums::add(int32_t row, int32_t head, WeightedSum pass) {
  Sum& sum = sums_[{row, head}];
  sum.values.resize(rounded_.size());
  if (pass.total != 0) {  // Otherwise the row sees no key of this pass, whose shift then means nothing.
    if (sum.total == 0) sum.shift = pass.shift;
    const float shift = std::max(sum.shift, pass.shift);
    const double old_factor = std::exp(double{sum.shift} - shift);
    const double new_factor = std::exp(double{pass.shift} - shift);
    for (size_t channel = 0; channel < sum.values.size(); ++channel) {
      sum.values[channel] = sum.values[channel] * old_factor + pass.values[channel] * new_factor;
    }
    sum.total = sum.total * old_factor + pass.total * new_factor;
    sum.shift = shift;
  }
  std::ranges::copy(sum.values, rounded_.begin());
  return {rounded_.data(), sum.shift, static_cast<float>(sum.total), pass.scale};
}

}  // namespace cascadekv::cpu
