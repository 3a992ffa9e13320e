#include "backends/cpu/append.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/elements.h"
#include "backends/cpu/thread_pool.h"

namespace cascadekv::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 18;

/// K or V: the new rows, and where they go.
struct Side {
  const RowsView& rows;
  const PagesView& pages;
  const HeadScales& scales;
  int32_t dim;
};

void store_token(const Kernels& kernels, const CacheView& cache, const Side& side, int32_t token,
                 int64_t slot) {
  const PagesView& pages = side.pages;
  const int32_t adjacent_channels = pages.quad_stride == 4 ? side.dim : 4;
  const size_t element = size_of(cache.dtype);
  std::array<Float8, kMaxQkDim> quantized;
  for (int32_t head = 0; head < cache.kv_heads; ++head) {
    const char* source = row_address(side.rows, token, head);
    if (side.rows.dtype != cache.dtype) {
      kernels.quantize(quantized.data(), source, side.rows.dtype, side.scales[head], side.dim);
      source = reinterpret_cast<const char*>(quantized.data());
    }
    const int64_t target = pages.offset(slot / cache.page_size, slot % cache.page_size, head);
    for (int32_t channel = 0; channel < side.dim; channel += adjacent_channels) {
      std::memmove(address(pages.data, cache.dtype, target + pages.channel_offset(channel)),
                   source + channel * element, adjacent_channels * element);
    }
  }
}

}  // namespace

void append(const Kernels& kernels, const AppendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const int64_t tokens_per_task =
      ceil_div(kElementsPerTask, int64_t{cache.kv_heads} * (cache.qk_dim + cache.v_dim));
  parallel_for(ceil_div<int64_t>(arguments.tokens, tokens_per_task), [&](int64_t task) {
    const int64_t end = std::min<int64_t>(arguments.tokens, (task + 1) * tokens_per_task);
    for (auto token = static_cast<int32_t>(task * tokens_per_task); token < end; ++token) {
      const int64_t slot = arguments.slots[token];
      if (slot < 0 || slot / cache.page_size >= cache.pages) continue;
      store_token(kernels, cache, {arguments.k, cache.k, cache.k_scale, cache.qk_dim}, token, slot);
      if (cache.v_dim == 0) continue;
      store_token(kernels, cache, {arguments.v, cache.v, cache.v_scale, cache.v_dim}, token, slot);
    }
  });
}

}  // namespace cascadekv::cpu
