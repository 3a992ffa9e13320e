// The uniform blocks of the shaders, whose GLSL explains them. The build checks every member against the
// SPIR-V.
#pragma once

#include <bit>
#include <cstddef>
#include <span>

#include "backends/vulkan/queue.h"
#include "contract/arguments.h"

namespace cascadekv::vulkan {

struct AttendUniforms {
  RowsView q;
  PagesView k;
  PagesView v;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView mask;
  int64_t mask_columns;
  const float* alibi_slopes;
  Destination result;
  const WorkItem* items;
  const TileQuery* queries;
  const int32_t* pages;
  float* partial_out;
  float* partial_lse;
  void* carry;
  HeadSlicing slicing;
  int32_t q_heads;
  int32_t qk_dim;
  int32_t v_dim;
  int32_t page_size;
  int32_t pass_keys;
  float scale;
  float scale_factor;
  float softcap;
};

struct MergeUniforms {
  SetsView values;
  SetsView lse;
  IndexView indptr;
  IndexView live_rows;
  const MergeRow* listed;
  Destination result;
  float lse_to_natural;
  int32_t heads;
  int32_t dim;
  int32_t sets;
  int32_t splits;
  uint32_t groups_per_row;
};

struct MergePairUniforms {
  StateView a;
  StateView b;
  const std::uint8_t* row_mask;
  Destination result;
  float lse_to_natural;
  int32_t heads;
  int32_t dim;
  uint32_t groups_per_row;
};

struct AppendUniforms {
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
  int32_t qk_dim;
  int32_t v_dim;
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

template <typename Uniforms>
std::span<const std::byte> bytes_of(const Uniforms& uniforms) {
  static_assert(sizeof(Uniforms) <= Queue::kUniformBytes);
  return std::as_bytes(std::span(&uniforms, 1));
}

/// How many elements one aligned load can take, 8, 4 or 1, at `data` plus any multiples of the strides.
template <typename... Strides>
int32_t vector_width_of(const void* data, DType dtype, Strides... strides) {
  const uint64_t bits =
      ((std::bit_cast<uint64_t>(data) / size_of(dtype)) | ... | static_cast<uint64_t>(strides));
  if (bits % 8 == 0) return 8;
  return bits % 4 == 0 ? 4 : 1;
}

}  // namespace cascadekv::vulkan
