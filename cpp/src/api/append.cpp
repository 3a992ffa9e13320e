#include "api/cache_view.h"
#include "cascadekv/kv.h"

namespace cascadekv {
namespace {

/// All but the slots.
AppendArguments checked(const Call& call, const Tensor& k_pages, const Tensor& v_pages, const Tensor& k,
                        const Tensor& v, Layout layout, const CacheScales& scales) {
  const bool is_dense = layout == Layout::packed4 || k_pages.rank == 3;
  const CacheShape shape = is_dense ? CacheShape{layout, std::nullopt, {"tokens"}}
                                    : CacheShape{layout, Axis{"pages"}, {"page_size"}};
  const CacheView cache = cache_view(call, {"k_pages", k_pages}, {"v_pages", v_pages}, shape, true);

  if (cache.dtype != DType::float8_e4m3fn) {
    call.dtype({"k", k}, {cache.dtype});
  } else if (k.dtype != cache.dtype) {
    call.floating({"k", k});
  } else if (scales.k.index() != 0 || scales.v.index() != 0) {
    call.fail("k is float8_e4m3fn and is stored as it is, expected no k_scale or v_scale");
  }
  call.dtype({"v", v}, {k.dtype});
  call.input({"k", k}, {{"tokens"}, {"kv_heads", cache.kv_heads}, {"dim", cache.qk_dim}});
  const Axis tokens{"tokens", k.shape[0]};
  call.input({"v", v}, {tokens, {"kv_heads", cache.kv_heads}, {"dim", cache.qk_dim}});
  return {.cache = with_scales(call, cache, scales),
          .k = rows_view(call.placed(k)),
          .v = rows_view(call.placed(v)),
          .slots = {},
          .tokens = call.extent({"k", k}, 0)};
}

}  // namespace

void append_kv(const Tensor& k_pages, const Tensor& v_pages, const Tensor& k, const Tensor& v,
               const Tensor& slots, Layout layout, const Placement& placement, const CacheScales& scales) {
  const Call call("append_kv", {"k_pages", k_pages}, placement);
  AppendArguments arguments = checked(call, k_pages, v_pages, k, v, layout, scales);
  arguments.slots = call.indices({"slots", slots}, {{"tokens", arguments.tokens}});
  if (k.elements() > 0 && k_pages.elements() > 0) call.backend().append(arguments, placement.stream);
  call.finish();
}

void append_kv(const Tensor& k_pages, const Tensor& v_pages, const Tensor& k, const Tensor& v,
               std::span<const std::int64_t> slots, Layout layout, const Placement& placement,
               const CacheScales& scales) {
  const Call call("append_kv", {"k_pages", k_pages}, placement);
  if (call.device().kind == DeviceKind::vulkan) {
    call.fail("slots is a span, which Vulkan does not take; pass a Tensor");
  }
  AppendArguments arguments = checked(call, k_pages, v_pages, k, v, layout, scales);
  if (std::ssize(slots) != arguments.tokens) {
    call.fail("slots has ", slots.size(), " entries, expected ", arguments.tokens, ", one for each token");
  }
  arguments.slots = {slots.data(), true};
  arguments.has_host_slots = true;
  if (k.elements() > 0 && k_pages.elements() > 0) call.backend().append(arguments, placement.stream);
}

}  // namespace cascadekv
