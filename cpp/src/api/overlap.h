// Whether strided views have bytes in common. Views that only interleave, such as K and V of one pool, do
// not.
#pragma once

#include "cascadekv/tensor.h"

namespace cascadekv {

// Both take tensors that have elements. Large views with unrelated strides can make the question too hard to
// settle in a few milliseconds, and then the answer is yes.
bool overlap(const Tensor& first, const Tensor& second);
/// Whether two indices name one element.
bool overlaps_itself(const Tensor& tensor);

/// If both are overlapping slices of one array along its first axis, how many indices later `second` begins.
/// Otherwise 0. It takes any tensors.
std::int64_t shift_between(const Tensor& first, const Tensor& second);

}  // namespace cascadekv
