// Stores new tokens in a cache. A thread owns one quad of one head, of both K and V.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"

ARGUMENTS AppendUniforms {
  PagesView k_pages;
  PagesView v_pages;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView k;
  RowsView v;
  IndexView slots;
  Address bad_slot;  // Host-visible: where a slot outside the cache is reported.
  Long pages;
  int page_size;
  int kv_heads;
  int qk_dim;
  int v_dim;
  int cache_dtype;
  uint groups_per_token;
}
arguments;

layout(buffer_reference, buffer_reference_align = 8) writeonly buffer BadSlot { Long slot; };

const int kSkippedSlot = -1;

// Correctly rounded division. A GPU's own may be off by a few ulps, which would move a value that lies on a
// float8 tie. With 24-bit mantissas a and b, this solves a * 2^places = (under + k) * b for the nearest
// integer k, where `under` is a rough quotient made too low. a * 2^places - under * b is below 2^31, so
// 32-bit arithmetic that wraps finds it exactly.
float rounded_quotient(float dividend, float divisor) {
  const float rough = dividend / divisor;
  if (!(abs(rough) > 1e-6 && abs(rough) < 1e6)) return rough;
  int top_exponent;
  int bottom_exponent;
  const float top = frexp(abs(dividend), top_exponent);
  const float bottom = frexp(abs(divisor), bottom_exponent);
  const int places = top < bottom ? 24 : 23;
  const uint whole_bottom = uint(ldexp(bottom, 24));
  const uint under = uint(ldexp(top / bottom, places)) - 8;
  const uint rest = (uint(ldexp(top, 24)) << places) - under * whole_bottom;
  const uint mantissa = under + (2 * rest + whole_bottom) / (2 * whole_bottom);
  return sign(rough) * ldexp(float(mantissa), top_exponent - bottom_exponent - places);
}

void store(PagesView pages, HeadScales scales, RowsView rows, int dim, int token, Long page, int slot,
           int head, int quad) {
  const int count = dim - 4 * quad;
  if (count <= 0) return;
  const int dtype = arguments.cache_dtype;
  const Address source = advanced(address_in(rows, token, head), 4 * quad, kInputType);
  const Address target =
      advanced(address_in(pages, dtype, page, slot, head), times(quad, pages.quad_stride), dtype);
  const uvec4 bits = load_quad_bits(source, kInputType, count, is_whole_quad(source, kInputType, count));
  if (dtype == kInputType) {
    store_quad_bits(target, kInputType, count, bits);
    return;
  }
  const float scale = scale_of(scales, head);
  vec4 values = widened(bits, kInputType);
  [[unroll]] for (int index = 0; index < 4; ++index) values[index] = rounded_quotient(values[index], scale);
  store_quad(target, kFloat8, count, values);
}

void main() {
  const int token = int(group_index() / arguments.groups_per_token);
  const uint index = group_index() % arguments.groups_per_token * kThreads + thread_index();
  const uint quads_per_head = (max(arguments.qk_dim, arguments.v_dim) + 3) / 4;
  const int head = int(index / quads_per_head);
  const int quad = int(index % quads_per_head);
  const Long position = index_at(arguments.slots, token);
  if (position == as_long(kSkippedSlot) || head >= arguments.kv_heads) return;
  const Long page = quotient(position, arguments.page_size);
  if (is_negative(position) || !is_less(page, arguments.pages)) {
    if (index == 0) BadSlot(pointer(arguments.bad_slot)).slot = position;
    return;
  }
  const int slot = as_int(position) - as_int(page) * arguments.page_size;
  store(arguments.k_pages, arguments.k_scale, arguments.k, arguments.qk_dim, token, page, slot, head, quad);
  store(arguments.v_pages, arguments.v_scale, arguments.v, arguments.v_dim, token, page, slot, head, quad);
}
