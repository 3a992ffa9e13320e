#include "support/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace cascadekv::test {
namespace {

struct Term {
  double score;
  const void* value;  // Null is a vector of zeros.
};

/// The mean of the values under the softmax of the scores.
Expected softmax_mean(std::vector<Term> terms, DType dtype, int64_t dim, LseBase base) {
  Expected expected{.out = Values(dim, 0), .spread = Values(dim, 0)};
  std::erase_if(terms, [](const Term& term) { return term.score == -kInf; });
  if (terms.empty()) return expected;
  double top = -kInf;
  for (const Term& term : terms) top = std::max(top, term.score);

  double total = 0;
  std::vector<float> value(dim);
  std::vector<float> largest(dim, 0);
  for (const Term& term : terms) {
    const double weight = std::exp(term.score - top);
    total += weight;
    if (term.value == nullptr) continue;
    read_floats(term.value, dtype, value);
    for (int64_t channel = 0; channel < dim; ++channel) {
      const double part = weight * value[channel];
      expected.out[channel] += part;
      expected.spread[channel] += std::abs(part);
      largest[channel] = std::max(largest[channel], std::abs(value[channel]));
    }
  }
  for (double& element : expected.out) element /= total;
  for (double& element : expected.spread) element /= total;
  expected.largest = std::ranges::max(largest);
  expected.lse = (top + std::log(total)) / (base == LseBase::e ? 1 : std::numbers::ln2);
  return expected;
}

/// Separate sums let the compiler use vectors.
double dot(const Values& first, const std::vector<float>& second) {
  constexpr size_t kLanes = 8;
  std::array<double, kLanes> sums{};
  size_t index = 0;
  for (; index + kLanes <= first.size(); index += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += first[index + lane] * second[index + lane];
  }
  double total = 0;
  for (; index < first.size(); ++index) total += first[index] * second[index];
  for (const double sum : sums) total += sum;
  return total;
}

/// What the mask adds to the score of the key that is `from_end` before the end of its request.
double bias_of(const Tensor& mask, int64_t row, int64_t head, int64_t from_end) {
  const int64_t column = mask.shape[mask.rank - 1] - from_end;
  if (column < 0) return 0;
  const double entry = mask.rank == 3 ? get(mask, {row, head, column}) : get(mask, {row, column});
  if (mask.dtype == DType::boolean) return entry == 0 ? -kInf : 0;
  return entry <= -1e38F ? -kInf : entry;
}

double scale_of(const Scale& scale, int64_t kv_head) {
  if (const auto* each = std::get_if<Tensor>(&scale))
    return each->rank == 0 ? get(*each, {}) : get(*each, {kv_head});
  return std::holds_alternative<double>(scale) ? std::get<double>(scale) : 1;
}

Expected scaled(Expected expected, double factor) {
  for (double& element : expected.out) element *= factor;
  for (double& element : expected.spread) element *= factor;
  expected.largest *= factor;
  return expected;
}

}  // namespace

Oracle attention_oracle(const Scenario& scenario, const Tensor& q, const Tensor& k, const Tensor& v,
                        const RunOptions& options) {
  return [=, slots = scenario.slots(), sights = scenario.sights()](int64_t row, int64_t head) {
    const int64_t dim = q.shape[2];
    const int64_t kv_head = head / (q.shape[1] / k.shape[2]);
    const auto page_size = static_cast<int32_t>(k.shape[1]);
    const double scale = options.scale.value_or(1 / std::sqrt(dim)) * scale_of(options.scales.k, kv_head);
    const auto [request, begin, end, query_position] = sights.at(row);
    std::vector<float> key(dim);
    Values query(dim);
    for (int64_t channel = 0; channel < dim; ++channel) query[channel] = get(q, {row, head, channel});

    std::vector<Term> terms;
    for (int32_t position = begin; position < end; ++position) {
      const int32_t slot = slots[request][position];
      const Index token{slot / page_size, slot % page_size, kv_head};
      read_floats(address(k, token), k.dtype, key);
      double score = scale * dot(query, key);
      if (options.softcap) score = *options.softcap * std::tanh(score / *options.softcap);
      if (options.alibi_slopes) score += get(*options.alibi_slopes, {head}) * (position - query_position);
      if (options.mask) score += bias_of(*options.mask, row, head, std::ssize(slots[request]) - position);
      terms.push_back({score, address(v, token)});
    }
    if (options.sinks) terms.push_back({get(*options.sinks, {head}), nullptr});
    return scaled(softmax_mean(std::move(terms), v.dtype, v.shape[3], options.lse_base),
                  scale_of(options.scales.v, kv_head));
  };
}

Oracle merge_oracle(const State& states, LseBase base) {
  return [=](int64_t row, int64_t head) {
    std::vector<Term> terms;
    for (int64_t index = 0; index < states.out.shape[1]; ++index) {
      const double lse = get(states.lse, {row, index, head}) * (base == LseBase::e ? 1 : std::numbers::ln2);
      if (!std::isinf(lse)) terms.push_back({lse, address(states.out, {row, index, head})});
    }
    return softmax_mean(std::move(terms), states.out.dtype, states.out.shape[3], base);
  };
}

}  // namespace cascadekv::test
