// What append_kv has in common with a cache's step.
#pragma once

#include "api/call.h"

namespace cascadekv {

/// Checks that k and v are [tokens, kv_heads, dim] of `dtype`, for a cache of that format.
void check_new_tokens(Call& call, const Tensor& k, const std::optional<Tensor>& v, DType dtype, Axis tokens,
                      const CacheView& format);

}  // namespace cascadekv
