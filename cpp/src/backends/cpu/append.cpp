#include "backends/cpu/append.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/elements.h"
#include "backends/cpu/thread_pool.h"

namespace cascadekv::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 17;

void store_token(const CacheView& cache, const PagesView& pages, int64_t slot, const RowsView& rows,
                 int32_t token) {
  const int32_t run = pages.quad_stride == 4 ? cache.dim : 4;  // Channels that are adjacent in the cache.
  const size_t element = size_of(cache.dtype);
  for (int32_t head = 0; head < cache.kv_heads; ++head) {
    const int64_t target = pages.offset(slot / cache.page_size, slot % cache.page_size, head);
    for (int32_t channel = 0; channel < cache.dim; channel += run) {
      std::memmove(address(pages.data, cache.dtype, target + pages.channel_offset(channel)),
                   row_address(rows, token, head) + channel * element, run * element);
    }
  }
}

}  // namespace

void append(const AppendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const int64_t per_task = ceil_div(kElementsPerTask, int64_t{cache.kv_heads} * cache.dim);
  parallel_for(ceil_div<int64_t>(arguments.tokens, per_task), [&](int64_t task) {
    const int64_t end = std::min<int64_t>(arguments.tokens, (task + 1) * per_task);
    for (auto token = static_cast<int32_t>(task * per_task); token < end; ++token) {
      const int64_t slot = arguments.slots[token];
      if (slot < 0 || slot / cache.page_size >= cache.pages) continue;
      store_token(cache, cache.k, slot, arguments.k, token);
      store_token(cache, cache.v, slot, arguments.v, token);
    }
  });
}

}  // namespace cascadekv::cpu
