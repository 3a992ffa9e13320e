// The merge of two states, possibly into the first. A thread owns one quad, and a workgroup owns whole heads.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"

struct StateView {
  RowsView out_;
  RowsView lse;
};

ARGUMENTS MergePairUniforms {
  StateView a;
  StateView b;
  Address row_mask;
  Destination result;
  float lse_to_natural;
  int heads;
  int dim;
  uint groups_per_row;
}
arguments;

float lse_of(StateView state, int row, int head) {
  return incoming_lse(load_float(address_in(state.lse, row, head), kFloat32), arguments.lse_to_natural);
}

vec4 weighted(StateView state, float lse, float shift, int row, int head, int channel) {
  if (is_minus_infinity(lse)) return vec4(0);
  const int dtype = dtype_of(state.out_);
  const Address address = advanced(address_in(state.out_, row, head), channel, dtype);
  return relative_exp(lse, shift) * load_quad(address, dtype, arguments.dim - channel);
}

void main() {
  const int row = int(group_index() / arguments.groups_per_row);
  if (!is_null(arguments.row_mask) && load_bits(plus(unhoisted(arguments.row_mask), row), 1) == 0) return;
  const int quads_per_head = (arguments.dim + 3) / 4;
  const int heads_per_group = quotient(kThreads, quads_per_head);
  const int in_group = quotient(thread_index(), quads_per_head);
  const int head = int(group_index() % arguments.groups_per_row) * heads_per_group + in_group;
  const int channel = remainder(thread_index(), quads_per_head) * 4;
  const bool has_work = in_group < heads_per_group && head < arguments.heads;

  vec2 lse = vec2(0);
  if (has_work) lse = vec2(lse_of(arguments.a, row, head), lse_of(arguments.b, row, head));
  // In place, every thread of a head must have read the LSE before one of them writes it.
  memoryBarrierBuffer();
  barrier();
  if (!has_work) return;
  const float shift = shift_for(max(lse.x, lse.y));
  const vec4 sums = weighted(arguments.a, lse.x, shift, row, head, channel) +
                    weighted(arguments.b, lse.y, shift, row, head, channel);
  const float total = relative_exp(lse.x, shift) + relative_exp(lse.y, shift);
  const Target target = final_target(arguments.result, row, head, shift, total, channel == 0);
  store_sums(target, channel, arguments.dim, sums);
}
