// Reads K and V of any layout into the one form that kernels know.
#pragma once

#include "api/call.h"
#include "cascadekv/kv.h"

namespace cascadekv {

struct CacheShape {
  Layout layout;
  std::optional<Axis> outer;  ///< The axis of pages or batch entries, if there is one.
  Axis slots;
  int64_t kv_heads = Axis::kAny;
  int64_t dim = Axis::kAny;
};

/// Checks `k` against `shape`, and `v` against `k`.
CacheView cache_view(const Call& call, Argument k, Argument v, const CacheShape& shape,
                     bool is_written = false);

/// Checks the scales, which only a float8 cache may have.
CacheView with_scales(const Call& call, CacheView cache, const CacheScales& scales);

}  // namespace cascadekv
