// Validated arguments of the back-end operations, as plain data that kernels take by value.
// Strides count elements. An optional array that is absent has null data.
#pragma once

#include <span>

#include "cascadekv/kv.h"
#include "cascadekv/tensor.h"
#include "contract/common.h"
#include "contract/schedule.h"

namespace cascadekv {

/// [rows, heads, ...] with a contiguous rest. If batch_rows is not 0, rows are [batch, batch_rows].
struct RowsView {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int32_t batch_rows = 0;
  DType dtype = DType::float32;

  [[nodiscard]] CASCADEKV_HOST_DEVICE int64_t offset(int32_t row, int32_t head) const {
    const auto [batch, within] = batch_rows == 0 ? Division{0, row} : divide(row, batch_rows);
    return batch * batch_stride + within * row_stride + head * head_stride;
  }
};

struct StateView {
  RowsView out;
  RowsView lse;
};

/// K or V in any layout. A dense cache is one page for each batch entry.
struct PagesView {
  void* data = nullptr;
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;
  int64_t quad_stride = 4;  ///< Between groups of four channels: 4 unless the layout is packed4.

  [[nodiscard]] CASCADEKV_HOST_DEVICE int64_t offset(int64_t page, int64_t slot, int32_t head) const {
    return page * page_stride + slot * slot_stride + head * head_stride;
  }
  [[nodiscard]] CASCADEKV_HOST_DEVICE int64_t channel_offset(int32_t channel) const {
    return channel / 4 * quad_stride + channel % 4;
  }
  bool operator==(const PagesView&) const = default;
};

/// What the stored elements of each KV head are multiplied by. It is 1 unless they are float8.
struct HeadScales {
  const float* each = nullptr;  ///< Optional, in place of `common`. Nobody has checked its values.
  int32_t stride = 0;           ///< Of `each`: 1, or 0 if it is one number.
  float common = 1;

  CASCADEKV_HOST_DEVICE float operator[](int32_t kv_head) const {
    return each == nullptr ? common : each[int64_t{kv_head} * stride];
  }
};

struct CacheView {
  PagesView k;
  PagesView v;
  int64_t pages = 0;
  int64_t page_size = 0;
  int32_t kv_heads = 0;
  int32_t qk_dim = 0;
  int32_t v_dim = 0;
  DType dtype = DType::float32;
  HeadScales k_scale{};
  HeadScales v_scale{};

  [[nodiscard]] bool has_contiguous_channels() const { return k.quad_stride == 4 && v.quad_stride == 4; }
  /// Whether V is the leading channels of K, as in latent attention.
  [[nodiscard]] bool is_latent() const { return k == v && v_dim <= qk_dim; }
};

/// A contiguous vector of int32 or int64.
struct IndexView {
  const void* data = nullptr;
  bool is_64_bit = false;

  CASCADEKV_HOST_DEVICE int64_t operator[](int64_t index) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

/// Where finished rows go. `lse_from_log2` turns a base-2 LSE into the caller's.
struct Destination {
  RowsView out;
  RowsView lse;    ///< Optional.
  RowsView sinks;  ///< Optional: natural-log logits, the same for every row.
  float lse_from_log2 = 1;
};

struct AttendArguments {
  RowsView q;
  CacheView cache;
  RowsView mask;  ///< Optional.
  int64_t mask_columns = 0;
  float scale = 1;
  float softcap = 0;  ///< 0: none.
  Destination result;
  const float* alibi_slopes = nullptr;  ///< Optional: [q_heads].
};

/// [rows, sets, heads, ...]. Ragged sets have a row_stride of 0.
struct SetsView {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t set_stride = 0;
  int64_t head_stride = 0;
  DType dtype = DType::float32;

  [[nodiscard]] CASCADEKV_HOST_DEVICE int64_t offset(int32_t row, int64_t set, int32_t head) const {
    return row * row_stride + set * set_stride + head * head_stride;
  }
};

/// The sets that make up one output row.
struct SetRange {
  int32_t row;
  int64_t begin;
  int64_t end;
  bool is_valid;
};

struct MergeArguments {
  SetsView values;
  SetsView lse;
  float lse_to_log2 = 1;
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  int64_t sets = 0;  ///< For each row, or in all if `indptr` or `listed` says which are whose.
  IndexView indptr;
  const MergeRow* listed = nullptr;
  IndexView live_rows;
  bool is_invariant = false;  ///< A row's bits may depend on its own sets alone, not on `rows` or `sets`.
  Destination result;

  [[nodiscard]] int64_t typical_sets() const {
    return listed != nullptr || indptr.data != nullptr ? ceil_div<int64_t>(sets, rows) : sets;
  }
  [[nodiscard]] CASCADEKV_HOST_DEVICE bool is_live(int32_t index) const {
    return live_rows.data == nullptr || index < live_rows[0];
  }
  [[nodiscard]] CASCADEKV_HOST_DEVICE SetRange range(int32_t index) const {
    if (listed != nullptr) {
      const MergeRow merge = listed[index];
      return {merge.row, merge.first_slot, merge.first_slot + merge.slots, true};
    }
    if (indptr.data == nullptr) return {index, 0, sets, true};
    const int64_t begin = indptr[index];
    const int64_t end = indptr[index + 1];
    if (begin < 0 || end < begin || end > sets) return {index, 0, 0, false};
    return {index, begin, end, true};
  }
};

/// `result` may be `a` itself.
struct MergePairArguments {
  StateView a;
  StateView b;
  const std::uint8_t* row_mask = nullptr;
  float lse_to_log2 = 1;
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  Destination result;
};

/// `k` and `v` of the cache's dtype are copied. Otherwise the cache is float8, and gets x / scale rounded to
/// nearest even, with anything past +-448 saturated and NaN kept. Slot -1 is skipped. So is any other slot
/// outside the cache, which only device memory can hold, and Backend::take_bad_slot then reports it.
/// With a v_dim of 0, only `k` is stored.
struct AppendArguments {
  CacheView cache;
  RowsView k;
  RowsView v;
  IndexView slots;
  int32_t tokens = 0;
  bool has_host_slots = false;  ///< They are read before the call returns. Only the CPU and CUDA take these.
};

/// The pages of one array: page p is `page_bytes` contiguous bytes at p * page_stride. Nothing need be
/// aligned. The source and the target are one array, or do not overlap.
struct PageArrays {
  const void* source;
  void* target;
  int64_t page_stride;
  int64_t page_bytes;
};

/// Makes every copy in every array. Both lists are host data, read before the call returns. No page is the
/// target of two copies, or both a source and a target in one array.
struct PageCopyArguments {
  std::span<const PageArrays> arrays;
  std::span<const PageCopy> copies;
};

}  // namespace cascadekv
