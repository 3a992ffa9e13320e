#include "backends/cuda/hopper/tensor_maps.h"

#include <array>

#include "backends/cuda/hopper/traits.h"
#include "backends/cuda/runtime.h"

namespace cascadekv::cuda::hopper {
namespace {

bool encode(CUtensorMap& map, const CacheView& cache, const PagesView& pages, int dim, int box_rows) {
  static const auto encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<int64_t, 3> counts{cache.page_size, cache.kv_heads, cache.pages};
  const std::array<int64_t, 3> steps{pages.slot_stride, pages.head_stride, pages.page_stride};
  std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(dim * size_of(cache.dtype) / 2)};
  std::array<cuuint64_t, 3> byte_strides{};
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    if (counts[axis] > 1 && steps[axis] <= 0) return false;
    sizes[axis + 1] = counts[axis];
    byte_strides[axis] = size_of(cache.dtype) * (counts[axis] > 1 ? steps[axis] : dim);
  }
  const std::array<cuuint32_t, 4> box{64, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  return encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, pages.data, sizes.data(), byte_strides.data(),
                      box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

TensorMaps tensor_maps_of(const CacheView& cache, bool has_one_page_items) {
  TensorMaps maps{};
  const int box_rows = cache.page_size % kSubtileKeys == kFewestBoxRows ? kFewestBoxRows : kSubtileKeys;
  const bool has_whole_boxes =
      cache.page_size % box_rows == 0 || (has_one_page_items && cache.page_size > box_rows);
  if (has_whole_boxes && encode(maps.k, cache, cache.k, cache.qk_dim, box_rows) &&
      encode(maps.v, cache, cache.v, cache.v_dim, box_rows)) {
    maps.box_rows = box_rows;
  }
  return maps;
}

}  // namespace cascadekv::cuda::hopper
