// Describes a KV cache to TMA, the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "contract/arguments.h"

namespace cascadekv::cuda::hopper {

/// The 128-byte swizzle repeats every 8 rows.
inline constexpr int kFewestBoxRows = 8;

/// A box is 128 bytes of each of `box_rows` consecutive slots of one page and head.
struct TensorMaps {
  CUtensorMap k;
  CUtensorMap v;
  int box_rows;  ///< 0 if TMA cannot address this cache, whose rows are then gathered one by one.
};

/// No box may cross a page, which `has_one_page_items` ensures for any page size.
TensorMaps tensor_maps_of(const CacheView& cache, bool has_one_page_items);

}  // namespace cascadekv::cuda::hopper
