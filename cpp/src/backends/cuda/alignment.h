// Whether every vector of `count` elements in a view can be moved by aligned accesses.
#pragma once

#include <algorithm>
#include <cstdint>

#include "contract/arguments.h"

namespace cascadekv::cuda {

/// `strides` is the bitwise or of them all, and `count` is a power of two.
inline bool is_aligned(const void* data, DType dtype, int64_t strides, int count) {
  const int bytes = std::min(16, count * size_of(dtype));
  return (reinterpret_cast<std::uintptr_t>(data) | strides * size_of(dtype)) % bytes == 0;
}

inline bool is_aligned(const RowsView& view, int count) {
  return is_aligned(view.data, view.dtype, view.batch_stride | view.row_stride | view.head_stride, count);
}

inline bool is_aligned(const SetsView& view, int count) {
  return is_aligned(view.data, view.dtype, view.row_stride | view.set_stride | view.head_stride, count);
}

inline bool is_aligned(const PagesView& view, DType dtype, int count) {
  return is_aligned(view.data, dtype, view.page_stride | view.slot_stride | view.head_stride, count);
}

inline bool is_aligned(const CacheView& cache, int count) {
  return cache.has_contiguous_channels() && (cache.qk_dim | cache.v_dim) % count == 0 &&
         is_aligned(cache.k, cache.dtype, count) && is_aligned(cache.v, cache.dtype, count);
}

}  // namespace cascadekv::cuda
