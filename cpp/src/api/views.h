// Turns checked, staged tensors into the views that kernels take.
#pragma once

#include "contract/arguments.h"

namespace cascadekv {

/// The stride of an axis, or 0 if it has a single index and so may claim any stride.
inline int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
}

/// Views [rows, heads, ...], or [batch, rows, heads, ...] if `is_batched`.
inline RowsView rows_view(const Tensor& tensor, bool is_batched = false, bool has_heads = true) {
  const int rows = is_batched ? 1 : 0;
  return {.data = tensor.data,
          .batch_stride = is_batched ? stride_of(tensor, 0) : 0,
          .row_stride = stride_of(tensor, rows),
          .head_stride = has_heads ? stride_of(tensor, rows + 1) : 0,
          .batch_rows = is_batched ? static_cast<int32_t>(tensor.shape[rows]) : 0,
          .dtype = tensor.dtype};
}

inline IndexView index_view(const Tensor& tensor) { return {tensor.data, tensor.dtype == DType::int64}; }

inline float to_log2(LseBase base) { return base == LseBase::e ? kLog2E : 1.0F; }
inline float from_log2(LseBase base) { return base == LseBase::e ? kLn2 : 1.0F; }

}  // namespace cascadekv
