#include "api/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "api/strided.h"

namespace cascadekv {
namespace {

using std::int64_t;

/// A few milliseconds of search.
constexpr int64_t kMostTries = 100'000;

/// step * x for any whole x from 0 to `most`.
struct Term {
  int64_t step;
  int64_t most;
};

/// A bounded linear Diophantine equation: can the terms add up to a target?
class Sum {
 public:
  void add(int64_t step, int64_t most) {
    if (step != 0 && most > 0) terms_.push_back({std::abs(step), most});
  }

  void add_bytes_of(const Tensor& tensor) {
    const int64_t element = size_of(tensor.dtype);
    add(1, element - 1);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] > 1) add(tensor.strides[axis] * element, tensor.shape[axis] - 1);
    }
  }

  bool may_equal(int64_t target) {
    std::ranges::sort(terms_, {}, &Term::step);
    join_gapless_terms();
    for (const Term& term : terms_) reach_.push_back(reach_.back() + term.step * term.most);
    return search(std::ssize(terms_), target);
  }

 private:
  /// A term whose values fill the gaps of the next makes one term with it.
  void join_gapless_terms() {
    std::vector<Term> joined;
    for (const Term& term : terms_) {
      Term* last = joined.empty() ? nullptr : &joined.back();
      if (last != nullptr && term.step % last->step == 0 && term.step / last->step <= last->most + 1) {
        last->most += term.step / last->step * term.most;
      } else {
        joined.push_back(term);
      }
    }
    terms_ = std::move(joined);
  }

  /// Over the `count` terms with the smallest steps.
  bool search(int64_t count, int64_t target) {
    if (target < 0 || target > reach_[count]) return false;
    if (count == 0 || ++tries_ > kMostTries) return true;
    // The larger terms move in multiples of their common divisor, so the smaller must make up the remainder.
    int64_t divisor = 0;
    for (int64_t smaller = count - 1; smaller >= 0; --smaller) {
      divisor = std::gcd(divisor, terms_[smaller].step);
      if (target % divisor > reach_[smaller]) return false;
    }
    const auto [step, most] = terms_[count - 1];
    for (int64_t x = std::min(most, target / step); x >= 0 && target - x * step <= reach_[count - 1]; --x) {
      if (search(count - 1, target - x * step)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  std::vector<int64_t> reach_{0};  // The greatest sum of the first i terms.
  int64_t tries_ = 0;
};

/// The usual case: each axis steps over all that the later ones reach.
bool is_nested(const Tensor& tensor) {
  int64_t reach = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (std::abs(tensor.strides[axis]) <= reach) return false;
    reach += std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
  }
  return true;
}

}  // namespace

bool overlap(const Tensor& first, const Tensor& second) {
  // A common byte is first.begin + a = second.last - b, where a and b are sums of index * |stride| over the
  // axes of each. So we ask whether a + b = second.last - first.begin has a solution.
  const ByteRange of_second(second);
  Sum distances;
  distances.add_bytes_of(first);
  distances.add_bytes_of(second);
  return distances.may_equal(of_second.end() - 1 - ByteRange(first).begin);
}

bool overlaps_itself(const Tensor& tensor) {
  if (is_nested(tensor)) return false;
  // Two indices name one element if sum(difference[axis] * stride[axis]) = 0. Take the first axis on which
  // they differ: its difference is 1 or more, and each later one is 1 - size or more. `excess` is the sum
  // above those.
  for (int first = 0; first < tensor.rank; ++first) {
    if (tensor.shape[first] == 1) continue;
    Sum excess;
    excess.add(tensor.strides[first], tensor.shape[first] - 2);
    int64_t least = std::abs(tensor.strides[first]);
    for (int later = first + 1; later < tensor.rank; ++later) {
      if (tensor.shape[later] == 1) continue;
      excess.add(tensor.strides[later], 2 * (tensor.shape[later] - 1));
      least -= std::abs(tensor.strides[later]) * (tensor.shape[later] - 1);
    }
    if (excess.may_equal(-least)) return true;
  }
  return false;
}

int64_t shift_between(const Tensor& first, const Tensor& second) {
  if (first.rank == 0 || first.elements() <= 0 || first.strides[0] == 0) return 0;
  Tensor whole = second;
  whole.data = first.data;
  if (whole != first) return 0;
  const int64_t bytes = static_cast<const char*>(second.data) - static_cast<const char*>(first.data);
  const auto [shift, rest] = std::div(bytes, first.strides[0] * size_of(first.dtype));
  if (rest != 0 || std::abs(shift) >= first.shape[0]) return 0;
  whole.shape[0] += std::abs(shift);
  return overlaps_itself(whole) ? 0 : shift;
}

}  // namespace cascadekv
