#include "support/accuracy.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace cascadekv::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr int64_t kSampledVectors = 36;

double lse_limit(double lse) { return 1e-3 + 1e-6 * std::abs(lse); }

bool is_within(double actual, double expected, double limit) {
  if (std::isnan(expected)) return std::isnan(actual);
  return std::isinf(expected) ? actual == expected : std::abs(actual - expected) <= limit;
}

AssertionResult check_vector(const Result& result, int64_t row, int64_t head, const Expected& expected,
                             Bound bound) {
  const auto failure = [&] { return AssertionFailure() << "row " << row << ", head " << head << ": "; };
  const double lse = get(result.lse, {row, head});
  if (!is_within(lse, expected.lse, lse_limit(expected.lse))) {
    return failure() << "the LSE is " << lse << ", expected " << expected.lse;
  }
  double error = 0;
  double norm = 0;
  for (int64_t channel = 0; channel < std::ssize(expected.out); ++channel) {
    const double actual = get(result.out, {row, head, channel});
    const double wanted = expected.out[channel];
    const double limit = bound.tolerance * expected.spread[channel] + 1e-6 * expected.largest;
    if (!is_within(actual, wanted, bound.is_per_vector ? kInf : limit)) {
      return failure() << "channel " << channel << " is " << actual << ", expected " << wanted;
    }
    error += (actual - wanted) * (actual - wanted);
    norm += wanted * wanted;
  }
  if (bound.is_per_vector && std::sqrt(error) > bound.tolerance * std::sqrt(norm)) {
    return failure() << "the relative error is " << std::sqrt(error / norm) << ", over " << bound.tolerance;
  }
  return AssertionSuccess();
}

AssertionResult check_oracle(const std::vector<Route>& routes, const Oracle& oracle, Bound bound,
                             bool checks_all) {
  const int64_t rows = routes.at(0).result.out.shape[0];
  const int64_t heads = routes.at(0).result.out.shape[1];
  const int64_t vectors = rows * heads;
  checks_all = checks_all || vectors <= kSampledVectors;
  Random random("sample");
  for (int64_t step = 0; step < (checks_all ? vectors : kSampledVectors); ++step) {
    // Head by head, so that keys stay in the cache. A sample has the first vector and the last.
    int64_t index = step;
    if (!checks_all && step > 0) {
      index = step == 1 ? vectors - 1 : random.between(0, static_cast<int32_t>(vectors - 1));
    }
    const Expected expected = oracle(index % rows, index / rows);
    for (const auto& [name, result] : routes) {
      AssertionResult outcome = check_vector(result, index % rows, index / rows, expected, bound);
      if (!outcome) return outcome << " in " << name;
    }
  }
  return AssertionSuccess();
}

constexpr size_t kLanes = 16;

/// The sizes are a multiple of kLanes. Separate sums let the compiler use vectors.
float squared_distance(const std::vector<float>& first, const std::vector<float>& second) {
  std::array<float, kLanes> sums{};
  for (size_t index = 0; index < first.size(); index += kLanes) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const float difference = first[index + lane] - second[index + lane];
      sums[lane] += difference * difference;
    }
  }
  float total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

AssertionResult check_pairs(const std::vector<Route>& routes, double tolerance) {
  const Tensor& shaped = routes.at(0).result.out;
  const int64_t heads = shaped.shape[1];
  const size_t dim = shaped.shape[2];
  const std::vector<float> zeros((dim + kLanes - 1) / kLanes * kLanes, 0);
  std::vector<std::vector<float>> outs(routes.size(), zeros);
  Values lses(routes.size());
  for (int64_t index = 0; index < shaped.shape[0] * heads; ++index) {
    const int64_t row = index / heads;
    const int64_t head = index % heads;
    double limit = 0;
    for (size_t route = 0; route < routes.size(); ++route) {
      const Result& result = routes[route].result;
      read_floats(address(result.out, {row, head}), result.out.dtype, std::span(outs[route]).first(dim));
      lses[route] = get(result.lse, {row, head});
      if (route == 0) limit = 2 * tolerance * std::sqrt(squared_distance(outs[0], zeros));
      for (size_t other = 0; other < route; ++other) {
        const double distance = std::sqrt(squared_distance(outs[route], outs[other]));
        const double lse_gap = std::abs(lses[route] - lses[other]);
        if (std::isfinite(distance + lse_gap) && distance <= limit && lse_gap <= 2 * lse_limit(lses[0]))
          continue;
        return AssertionFailure() << "row " << row << ", head " << head << ": " << routes[route].name
                                  << " and " << routes[other].name << " are " << distance
                                  << " apart, the limit being " << limit << ", with LSE " << lses[route]
                                  << " and " << lses[other];
      }
    }
  }
  return AssertionSuccess();
}

}  // namespace

double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return 1e-3;
    case DType::bfloat16: return 8e-3;
    default: return 5e-5;
  }
}

AssertionResult matches(const Result& result, const Oracle& oracle, Bound bound) {
  return check_oracle({{"the result", result.on(kHost)}}, oracle, bound, true);
}

AssertionResult routes_match(std::vector<Route> routes, const Oracle& oracle, Bound bound, bool checks_all) {
  for (Route& route : routes) route.result = route.result.on(kHost);
  const AssertionResult outcome = check_oracle(routes, oracle, bound, checks_all);
  return outcome ? check_pairs(routes, bound.tolerance) : outcome;
}

}  // namespace cascadekv::test
