// The uniform blocks of the shaders, byte for byte, and how wide the loads from their views can be.
#pragma once

#include <bit>
#include <cstddef>
#include <span>

#include "backends/vulkan/queue.h"
#include "contract/arguments.h"

namespace cascadekv::vulkan {

// shaders/views.glsl and shaders/tasks.glsl repeat these.
static_assert(sizeof(RowsView) == 40 && sizeof(PagesView) == 40 && sizeof(SetsView) == 40 &&
              sizeof(HeadScales) == 16 && sizeof(IndexView) == 16 && sizeof(Destination) == 128 &&
              sizeof(WorkItem) == 32 && sizeof(TileQuery) == 28 && sizeof(MergeRow) == 12 &&
              sizeof(HeadSlicing) == 16);

struct AttendBlock {
  RowsView q;
  PagesView k;
  PagesView v;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView mask;
  int64_t mask_columns;
  Destination result;
  const WorkItem* items;
  const TileQuery* queries;
  const int32_t* pages;
  float* partial_values;
  float* partial_lse;
  void* carry;
  HeadSlicing slicing;
  int32_t q_heads;
  int32_t dim;
  int32_t page_size;
  int32_t leg_keys;
  float scale;
  float softcap;
};

struct MergeBlock {
  SetsView values;
  SetsView lse;
  IndexView indptr;
  IndexView live_rows;
  const MergeRow* listed;
  Destination result;
  float lse_to_log2;
  int32_t heads;
  int32_t dim;
  int32_t sets;
  int32_t ways;
  uint32_t groups_per_row;
};

struct MergePairBlock {
  StateView a;
  StateView b;
  const std::uint8_t* row_mask;
  Destination result;
  float lse_to_log2;
  int32_t heads;
  int32_t dim;
  uint32_t groups_per_row;
};

struct AppendBlock {
  PagesView k_pages;
  PagesView v_pages;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView k;
  RowsView v;
  IndexView slots;
  int64_t* bad_slot;
  int64_t pages;
  int32_t page_size;
  int32_t kv_heads;
  int32_t dim;
  int32_t cache_dtype;
  uint32_t groups_per_token;
};

struct CopyPagesUniforms {
  const PageArrays* arrays;
  const PageCopy* copies;
  uint32_t copy_count;
  uint32_t chunks_per_page;
  int32_t chunk_bytes;
};

template <typename Arguments>
std::span<const std::byte> bytes_of(const Arguments& block) {
  static_assert(sizeof(Arguments) <= Queue::kArgumentBytes);
  return std::as_bytes(std::span(&block, 1));
}

/// The longest aligned run of elements, 8, 4 or 1, that starts at `data` and at every multiple of the
/// strides.
template <typename... Strides>
int32_t run_of(const void* data, DType dtype, Strides... strides) {
  const uint64_t bits =
      ((std::bit_cast<uint64_t>(data) / size_of(dtype)) | ... | static_cast<uint64_t>(strides));
  if (bits % 8 == 0) return 8;
  return bits % 4 == 0 ? 4 : 1;
}

}  // namespace cascadekv::vulkan
