#include "api/append.h"

#include <algorithm>
#include <vector>

#include "api/cache_view.h"
#include "api/views.h"
#include "cascadekv/kv.h"

namespace cascadekv {
namespace {

/// Checks all but the slots.
CacheArgument check_append(Call& call, const Tensor& k_pages, const std::optional<Tensor>& v_pages,
                           const Tensor& k, const std::optional<Tensor>& v, Layout layout,
                           const CacheScales& scales) {
  const bool is_dense = layout == Layout::packed4 || k_pages.rank == 3;
  const CacheShape shape = is_dense ? CacheShape{layout, std::nullopt, {"tokens"}}
                                    : CacheShape{layout, Axis{"pages"}, {"page_size"}};
  if (v_pages.has_value() != v.has_value()) {
    call.fail(v ? "v" : "v_pages", " is given without ", v ? "v_pages" : "v",
              ", expected both, or for a latent cache neither");
  }
  if (!v && scales.v.index() != 0) call.fail("v_scale is given without v, expected k_scale alone");
  std::optional<Argument> values;
  if (v_pages) values.emplace("v_pages", *v_pages);
  const CacheArgument cache(call, {"k_pages", k_pages}, values, scales, shape, true);
  const bool is_quantized = k_pages.dtype == DType::float8_e4m3fn && k.dtype != k_pages.dtype;
  if (is_quantized) {
    call.floating({"k", k});
  } else if (scales.k.index() != 0 || scales.v.index() != 0) {
    call.fail("k is float8_e4m3fn and is stored as it is, expected no k_scale or v_scale");
  }
  check_new_tokens(call, k, v, is_quantized ? k.dtype : k_pages.dtype, {"tokens"}, cache.format());
  return cache;
}

void check_host_slots(const Call& call, IndexView slots, int64_t tokens, const CacheArgument& cache) {
  const CacheView& format = cache.format();
  std::vector<int64_t> written;
  written.reserve(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t slot = slots[token];
    if (slot == -1) continue;
    if (slot < 0 || format.page_size == 0 || slot / format.page_size >= format.pages) {
      call.fail("slots[", token, "] is ", slot, ", expected -1 or one of the cache's ",
                format.pages * format.page_size, " slots");
    }
    written.push_back(slot);
  }
  std::ranges::sort(written);
  if (const auto repeated = std::ranges::adjacent_find(written); repeated != written.end()) {
    call.fail("slots holds ", *repeated, " more than once, expected a slot of its own for each token, or -1");
  }
  if (cache.slot_shift() == 0) return;
  for (const int64_t slot : written) {
    if (!std::ranges::binary_search(written, slot + cache.slot_shift())) continue;
    call.fail("v_pages overlaps k_pages, and the value of slot ", slot, " would land on the key of slot ",
              slot + cache.slot_shift());
  }
}

void launch(const Call& call, Staging& staging, const CacheArgument& cache, const Tensor& k,
            const std::optional<Tensor>& v, IndexView slots, bool has_host_slots, Stream stream) {
  const AppendArguments arguments{.cache = cache.view(staging),
                                  .k = rows_view(staging.input(k)),
                                  .v = v ? rows_view(staging.input(*v)) : RowsView{},
                                  .slots = slots,
                                  .tokens = static_cast<int32_t>(k.shape[0]),
                                  .has_host_slots = has_host_slots};
  if (k.elements() > 0 && arguments.cache.page_size > 0) call.backend().append(arguments, stream);
  staging.finish();
}

}  // namespace

void check_new_tokens(Call& call, const Tensor& k, const std::optional<Tensor>& v, DType dtype, Axis tokens,
                      const CacheView& format) {
  call.dtype({"k", k}, {dtype});
  if (v) call.dtype({"v", *v}, {dtype});
  call.input({"k", k}, {tokens, {"kv_heads", format.kv_heads}, {"dim", format.qk_dim}});
  tokens.size = call.extent({"k", k}, 0);
  if (v) call.input({"v", *v}, {tokens, {"kv_heads", format.kv_heads}, {"dim", format.v_dim}});
}

void append_kv(const Tensor& k_pages, const std::optional<Tensor>& v_pages, const Tensor& k,
               const std::optional<Tensor>& v, const Tensor& slots, Layout layout, const Placement& placement,
               const CacheScales& scales) {
  Call call("append_kv", {"k_pages", k_pages}, placement);
  const CacheArgument cache = check_append(call, k_pages, v_pages, k, v, layout, scales);
  call.indices({"slots", slots}, {{"tokens", k.shape[0]}});
  if (slots.device == Device{}) check_host_slots(call, index_view(slots), k.shape[0], cache);
  Staging staging(call.device());
  launch(call, staging, cache, k, v, index_view(staging.input(slots)), false, placement.stream);
}

void append_kv(const Tensor& k_pages, const std::optional<Tensor>& v_pages, const Tensor& k,
               const std::optional<Tensor>& v, std::span<const std::int64_t> slots, Layout layout,
               const Placement& placement, const CacheScales& scales) {
  Call call("append_kv", {"k_pages", k_pages}, placement);
  if (call.device().kind == DeviceKind::vulkan) {
    call.fail("slots is a span, which Vulkan does not take; pass a Tensor");
  }
  const CacheArgument cache = check_append(call, k_pages, v_pages, k, v, layout, scales);
  if (std::ssize(slots) != k.shape[0]) {
    call.fail("slots has ", slots.size(), " entries, expected ", k.shape[0], ", one for each token");
  }
  const IndexView view{slots.data(), true};
  check_host_slots(call, view, k.shape[0], cache);
  Staging staging(call.device());
  launch(call, staging, cache, k, v, view, true, placement.stream);
}

}  // namespace cascadekv
