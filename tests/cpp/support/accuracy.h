// The documented accuracy bounds, as assertions.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/oracle.h"

namespace cascadekv::test {

double tolerance_of(DType dtype);

/// The LSE is always held to 1e-3 + 1e-6 * |lse|.
struct Bound {
  double tolerance;
  bool is_per_vector;

  /// The relative L2 error of each vector, for unit-normal inputs. Below dim 32 it is the other bound.
  static Bound per_vector(DType dtype, int64_t dim) { return {tolerance_of(dtype), dim >= 32}; }
  /// tolerance * sum(p * |v|) + 1e-6 * max |v| for each element, for any inputs.
  static Bound per_element(DType dtype) { return {tolerance_of(dtype), false}; }
};

/// One way to compute a result.
struct Route {
  std::string name;
  Result result;
};

/// Holds every element to the oracle. Where that has NaN or the empty state, the result must have it too.
testing::AssertionResult matches(const Result& result, const Oracle& oracle, Bound bound);

/// Holds each route to the oracle, everywhere or on a sample of the vectors. Also holds every vector of
/// each route to the other routes, at twice the bound. The bound must be per vector.
testing::AssertionResult routes_match(std::vector<Route> routes, const Oracle& oracle, Bound bound,
                                      bool checks_all);

}  // namespace cascadekv::test
