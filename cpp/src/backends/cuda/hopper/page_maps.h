// Describes a cache to the tensor copy engine.
#pragma once

#include <cuda.h>

#include "contract/arguments.h"

namespace cascadekv::cuda::hopper {

/// A box is 64 channels of `box_rows` consecutive slots of one page and head.
struct PageMaps {
  CUtensorMap k;
  CUtensorMap v;
  int box_rows;  ///< 0 if the engine cannot address this cache, whose rows are then gathered one by one.
};

PageMaps map_pages(const CacheView& cache);

}  // namespace cascadekv::cuda::hopper
