// The merge of two states, perhaps into the first. A thread owns one quad, and a workgroup whole heads.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"

struct StateView {
  RowsView values;
  RowsView lse;
};

layout(binding = 0, scalar) uniform Arguments {
  StateView a;
  StateView b;
  uint64_t row_mask;
  Destination result;
  float lse_to_log2;
  int heads;
  int dim;
  uint groups_per_row;
}
arguments;

float lse_of(StateView state, int row, int head) {
  return incoming_lse(load_float(address_in(state.lse, row, head), kFloat32), arguments.lse_to_log2);
}

vec4 weighted(StateView state, float lse, float shift, int row, int head, int channel) {
  if (lse == -kInfinity) return vec4(0);
  const int dtype = dtype_of(state.values);
  const uint64_t address = advanced(address_in(state.values, row, head), channel, dtype);
  return exp2(lse - shift) * load_quad(address, dtype, arguments.dim - channel);
}

void main() {
  const int row = int(group_index() / arguments.groups_per_row);
  if (arguments.row_mask != kNull && load_bits(guarded(arguments.row_mask) + row, 1) == 0) return;
  const int quads_per_head = (arguments.dim + 3) / 4;
  const int heads_per_group = quotient(kThreads, quads_per_head);
  const int in_group = quotient(thread_index(), quads_per_head);
  const int head = int(group_index() % arguments.groups_per_row) * heads_per_group + in_group;
  const int channel = remainder(thread_index(), quads_per_head) * 4;
  const bool is_busy = in_group < heads_per_group && head < arguments.heads;

  vec2 lse = vec2(0);
  if (is_busy) lse = vec2(lse_of(arguments.a, row, head), lse_of(arguments.b, row, head));
  // In place, every thread of a head must have read the LSE before one of them writes it.
  memoryBarrierBuffer();
  barrier();
  if (!is_busy) return;
  const float shift = shift_for(max(lse.x, lse.y));
  const vec4 sums = weighted(arguments.a, lse.x, shift, row, head, channel) +
                    weighted(arguments.b, lse.y, shift, row, head, channel);
  const float total = exp2(lse.x - shift) + exp2(lse.y - shift);
  const Target target = final_target(arguments.result, row, head, shift, total, channel == 0);
  store_sums(target, channel, arguments.dim, sums);
}
