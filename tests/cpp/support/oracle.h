// Attention and merges in float64, one (row, head) vector at a time. It shares no code with the library.
#pragma once

#include <functional>

#include "support/scenario.h"

namespace cascadekv::test {

struct Expected {
  Values out;
  double lse = -kInf;
  Values spread;       ///< sum(p * |v|) for each channel, p being the softmax weights.
  double largest = 0;  ///< max |v|
};

/// It views host tensors, which must outlive it.
using Oracle = std::function<Expected(int64_t row, int64_t head)>;

/// k and v are [pages, page_size, kv_heads, dim], whatever the layout in `options`.
Oracle attention_oracle(const Scenario& scenario, const Tensor& q, const Tensor& k, const Tensor& v,
                        const RunOptions& options);

/// `states.out` is [rows, sets, heads, dim].
Oracle merge_oracle(const State& states, LseBase base = LseBase::e);

}  // namespace cascadekv::test
