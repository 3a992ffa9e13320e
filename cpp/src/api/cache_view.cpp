#include "api/cache_view.h"

#include <cmath>

namespace cascadekv {
namespace {

/// Where each axis of one page is. Only packed4 has `quads`.
struct AxisOrder {
  int slots;
  int heads;
  int quads = -1;
};

AxisOrder axis_order(Layout layout, bool is_key) {
  switch (layout) {
    case Layout::nhd: return {0, 1};
    case Layout::hnd: return {1, 0};
    default: return is_key ? AxisOrder{2, 0, 1} : AxisOrder{1, 0, 2};
  }
}

Axes axes_of(const CacheShape& shape, AxisOrder order) {
  Axes axes;
  if (shape.outer) axes.add(*shape.outer);
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == order.slots) {
      axes.add(shape.slots);
    } else if (axis == order.heads) {
      axes.add({"kv_heads", shape.kv_heads});
    } else if (axis == order.quads) {
      axes.add({"dim/4", shape.dim == Axis::kAny ? Axis::kAny : shape.dim / 4});
    } else {
      axes.add({"dim", shape.dim});
    }
  }
  if (order.quads >= 0) axes.add({"pack", 4});
  return axes;
}

PagesView pages_view(const Tensor& tensor, int first, AxisOrder order) {
  const bool has_quads = order.quads >= 0 && tensor.shape[first + order.quads] > 1;
  return {.data = tensor.data,
          .page_stride = first == 0 ? 0 : stride_of(tensor, 0),
          .slot_stride = stride_of(tensor, first + order.slots),
          .head_stride = stride_of(tensor, first + order.heads),
          .quad_stride = has_quads ? tensor.strides[first + order.quads] : 4};
}

HeadScales head_scales(const Call& call, std::string_view name, const Scale& scale, const CacheView& cache) {
  if (std::holds_alternative<std::monostate>(scale)) return {};
  if (cache.dtype != DType::float8_e4m3fn) {
    call.fail(name, " is given for a cache of ", name_of(cache.dtype),
              ", expected it only for float8_e4m3fn");
  }
  if (const auto* each = std::get_if<Tensor>(&scale)) {
    call.dtype({name, *each}, {DType::float32});
    call.input({name, *each}, each->rank == 0 ? Axes{} : Axes{{"kv_heads", cache.kv_heads}});
    return {.each = static_cast<const float*>(call.placed(*each).data), .stride = each->rank};
  }
  const double given = std::get<double>(scale);
  const auto common = static_cast<float>(given);
  if (!std::isnormal(common) || common < 0)
    call.fail(name, " is ", given, ", expected a finite float32 above 0");
  return {.common = common};
}

}  // namespace

CacheView cache_view(const Call& call, Argument k, Argument v, const CacheShape& shape, bool is_written) {
  const bool is_packed = shape.layout == Layout::packed4;
  if (is_packed && shape.dim != Axis::kAny && shape.dim % 4 != 0) {
    call.fail("layout is packed4, which needs a dim that is a multiple of 4, not ", shape.dim);
  }
  const auto check = is_written ? &Call::output : &Call::input;
  const int first = shape.outer ? 1 : 0;
  const AxisOrder k_order = axis_order(shape.layout, true);
  const AxisOrder v_order = axis_order(shape.layout, false);
  call.dtype(k, {DType::float16, DType::bfloat16, DType::float32, DType::float8_e4m3fn});
  call.dtype(v, {k.tensor.dtype});
  (call.*check)(k, axes_of(shape, k_order));

  CacheView cache{.k = {},
                  .v = {},
                  .pages = shape.outer ? k.tensor.shape[0] : 1,
                  .page_size = call.extent(k, first + k_order.slots),
                  .kv_heads = call.extent(k, first + k_order.heads),
                  .qk_dim = is_packed ? 4 * call.extent(k, first + k_order.quads, kMaxHeadDim / 4)
                                      : call.extent(k, first + 2, kMaxHeadDim),
                  .dtype = k.tensor.dtype};
  cache.v_dim = cache.qk_dim;
  CacheShape exact{
      shape.layout, shape.outer, {shape.slots.name, cache.page_size}, cache.kv_heads, cache.qk_dim};
  if (exact.outer) exact.outer->size = cache.pages;
  (call.*check)(v, axes_of(exact, v_order));
  cache.k = pages_view(call.placed(k.tensor, is_written), first, k_order);
  cache.v = pages_view(call.placed(v.tensor, is_written), first, v_order);
  return cache;
}

CacheView with_scales(const Call& call, CacheView cache, const CacheScales& scales) {
  cache.k_scale = head_scales(call, "k_scale", scales.k, cache);
  cache.v_scale = head_scales(call, "v_scale", scales.v, cache);
  return cache;
}

}  // namespace cascadekv
