#include "api/cache_view.h"

#include <cmath>

#include "api/overlap.h"
#include "api/views.h"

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

Axes axes_of(const CacheShape& shape, AxisOrder order, int64_t dim) {
  Axes axes;
  if (shape.outer) axes.add(*shape.outer);
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == order.slots) {
      axes.add(shape.slots);
    } else if (axis == order.heads) {
      axes.add({"kv_heads", shape.kv_heads});
    } else if (axis == order.quads) {
      axes.add({"dim/4", dim == Axis::kAny ? Axis::kAny : dim / 4});
    } else {
      axes.add({"dim", dim});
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

HeadScales scale_view(Staging& staging, const Scale& scale) {
  if (const auto* each = std::get_if<Tensor>(&scale)) {
    return {.each = static_cast<const float*>(staging.input(*each).data), .stride = each->rank};
  }
  const auto* common = std::get_if<double>(&scale);
  return {.common = common == nullptr ? 1 : static_cast<float>(*common)};
}

}  // namespace

void check_scale(Call& call, std::string_view name, const Scale& scale, const CacheView& format) {
  if (std::holds_alternative<std::monostate>(scale)) return;
  if (format.dtype != DType::float8_e4m3fn) {
    call.fail(name, " is given for a cache of ", name_of(format.dtype),
              ", expected it only for float8_e4m3fn");
  }
  if (const auto* each = std::get_if<Tensor>(&scale)) {
    call.dtype({name, *each}, {DType::float32});
    call.input({name, *each}, each->rank == 0 ? Axes{} : Axes{{"kv_heads", format.kv_heads}});
  } else if (const double given = std::get<double>(scale);
             !std::isnormal(static_cast<float>(given)) || given < 0) {
    call.fail(name, " is ", given, ", expected a finite float32 above 0");
  }
}

CacheArgument::CacheArgument(Call& call, Argument k, std::optional<Argument> v, const CacheScales& scales,
                             const CacheShape& shape, bool is_written)
    : k_(k.tensor),
      v_(v ? &v->tensor : nullptr),
      scales_(scales),
      layout_(shape.layout),
      has_outer_axis_(shape.outer),
      is_written_(is_written) {
  const bool is_packed = shape.layout == Layout::packed4;
  if (is_packed && shape.qk_dim != Axis::kAny && shape.qk_dim % 4 != 0) {
    call.fail("layout is packed4, which needs a dim that is a multiple of 4, not ", shape.qk_dim);
  }
  const auto check = is_written ? &Call::output : &Call::input;
  const int first = has_outer_axis_ ? 1 : 0;
  const auto dim_of = [&](Argument pages, AxisOrder order, int limit) {
    return is_packed ? 4 * call.extent(pages, first + order.quads, limit / 4)
                     : call.extent(pages, first + 2, limit);
  };
  const AxisOrder order = axis_order(shape.layout, true);
  call.dtype(k, {DType::float16, DType::bfloat16, DType::float32, DType::float8_e4m3fn});
  if (v) call.dtype(*v, {k_.dtype});
  (call.*check)(k, axes_of(shape, order, shape.qk_dim));

  format_.pages = has_outer_axis_ ? k_.shape[0] : 1;
  format_.page_size = call.extent(k, first + order.slots);
  format_.kv_heads = call.extent(k, first + order.heads);
  format_.qk_dim = dim_of(k, order, kMaxQkDim);
  format_.dtype = k_.dtype;
  if (v) {
    if (is_written && (has_outer_axis_ || order.slots == 0)) {
      slot_shift_ = shift_between(k_, *v_) * (has_outer_axis_ ? format_.page_size : 1);
      if (slot_shift_ != 0) call.allow_overlap(k.name, v->name);
    }
    CacheShape exact{shape.layout, shape.outer, {shape.slots.name, format_.page_size}, format_.kv_heads};
    if (exact.outer) exact.outer->size = format_.pages;
    const AxisOrder v_order = axis_order(shape.layout, false);
    (call.*check)(*v, axes_of(exact, v_order, shape.v_dim));
    format_.v_dim = dim_of(*v, v_order, kMaxVDim);
  }
  check_scale(call, "k_scale", scales.k, format_);
  check_scale(call, "v_scale", scales.v, format_);
}

CacheView CacheArgument::view(Staging& staging) const {
  const auto stage = is_written_ ? &Staging::output : &Staging::input;
  const int first = has_outer_axis_ ? 1 : 0;
  CacheView view = format_;
  view.k = pages_view((staging.*stage)(k_), first, axis_order(layout_, true));
  if (v_ != nullptr) view.v = pages_view((staging.*stage)(*v_), first, axis_order(layout_, false));
  view.k_scale = scale_view(staging, scales_.k);
  view.v_scale = scale_view(staging, scales_.v);
  return view;
}

}  // namespace cascadekv
