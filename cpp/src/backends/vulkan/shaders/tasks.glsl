// What both attention shaders do around their arithmetic: find a task's rows and keys, edit its scores and
// finish its rows. A workgroup runs one leg of one task. A long task has several legs, each in a dispatch of
// its own, and one leaves its running state in the carry for the next.

layout(constant_id = 4) const int kRows = 16;

layout(binding = 0, scalar) uniform Arguments {
  RowsView q;
  PagesView k;
  PagesView v;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView mask;
  int64_t mask_columns;
  Destination result;
  uint64_t items;
  uint64_t queries;
  uint64_t pages;
  uint64_t partial_values;
  uint64_t partial_lse;
  uint64_t carry;
  int group;
  int slices_per_group;
  int slice_width;
  int slices;
  int q_heads;
  int dim;
  int page_size;
  int leg_keys;
  float scale;
  float softcap;
}
arguments;

struct WorkItem {
  int first_query;
  int queries;
  int first_page;
  int key_begin;
  int key_end;
  int split;
  int band_begin;
  int band_size;
};

struct TileQuery {
  int row;
  int visible_begin;
  int visible_end;
  int request_end;
  int first_slot;
  int request;
  int position;
};

layout(buffer_reference, scalar, buffer_reference_align = 16) readonly buffer WorkItems { WorkItem at[]; };
layout(buffer_reference, scalar, buffer_reference_align = 4) readonly buffer TileQueries { TileQuery at[]; };
layout(buffer_reference, scalar, buffer_reference_align = 4) readonly buffer PageIds { int at[]; };

struct Task {
  WorkItem item;  // With the keys of this leg only, which may be none.
  bool is_last_leg;
  int kv_head;
  int first_head;
  int heads;
  int rows;
};

Task own_task() {
  const int index = int(group_index());
  WorkItem item = WorkItems(arguments.items).at[quotient(index, arguments.slices)];
  int slice = index - item.band_begin * arguments.slices;
  if (item.band_size > 1) {
    const int in_band = remainder(slice, item.band_size);
    slice = quotient(slice, item.band_size);
    item = WorkItems(arguments.items).at[item.band_begin + in_band];
  }
  item.key_begin += part.leg * arguments.leg_keys;
  const bool is_last_leg = item.key_end - item.key_begin <= arguments.leg_keys;
  if (!is_last_leg) item.key_end = item.key_begin + arguments.leg_keys;

  const int kv_head = quotient(slice, arguments.slices_per_group);
  const int skipped = remainder(slice, arguments.slices_per_group) * arguments.slice_width;
  const int heads = min(arguments.group - skipped, arguments.slice_width);
  return Task(item, is_last_leg, kv_head, kv_head * arguments.group + skipped, heads, item.queries * heads);
}

// One query for one head. Its visible interval is narrowed to the leg's keys.
struct Row {
  TileQuery query;
  int head;
};

// An index past the task's last row repeats that row.
Row row_of(Task task, int index) {
  index = min(index, task.rows - 1);
  TileQuery query = TileQueries(arguments.queries).at[task.item.first_query + quotient(index, task.heads)];
  query.visible_begin = max(query.visible_begin, task.item.key_begin);
  query.visible_end = min(query.visible_end, task.item.key_end);
  return Row(query, task.first_head + remainder(index, task.heads));
}

struct Place {
  int page;
  int slot;
};

// A key past the leg's last repeats that key, so that loading it needs no branch.
Place place_of(Task task, int key) {
  key = min(key, task.item.key_end - 1);
  const int page = PageIds(arguments.pages).at[task.item.first_page + quotient(key, arguments.page_size)];
  return Place(page, remainder(key, arguments.page_size));
}

uint64_t address_in(PagesView view, Task task, Place place) {
  return address_in(view, kInputType, place.page, place.slot, task.kv_head);
}

float cache_scale(HeadScales scales, Task task) {
  return kInputType == kFloat8 ? scale_of(scales, task.kv_head) : 1.0;
}

// GLSL's own tanh may overflow, and loses the low bits of a small result.
float capped(float score) {
  const float x = score / arguments.softcap;
  const float square = x * x;
  if (square < 0.04) return score * (1.0 - square * (1.0 / 3 - square * (2.0 / 15 - square * (17.0 / 315))));
  const float rest = exp2(-2.0 * kLog2E * abs(x));
  return (x < 0.0 ? -arguments.softcap : arguments.softcap) * (1.0 - rest) / (1.0 + rest);
}

bool sees(Row row, int key) { return key >= row.query.visible_begin && key < row.query.visible_end; }

// Applies the softcap and the mask to the natural-log score of a key that the row sees by position.
float edited(float score, Row row, int key) {
  if (arguments.softcap != 0.0) score = capped(score);
  const int64_t column = arguments.mask_columns - (row.query.request_end - key);
  if (column < 0) return score;
  const int dtype = dtype_of(arguments.mask);
  const uint64_t address = advanced(address_in(arguments.mask, row.query.row, row.head), column, dtype);
  if (dtype == kBool) return load_bits(address, 1) != 0 ? score : -kInfinity;
  const float bias = load_float(address, dtype);
  return bias <= -1e38 ? -kInfinity : score + bias;
}

// A row's carry is a quad that holds the shift and total of even legs and of odd ones, and then its sums.
uint64_t carry_of(int index) {
  const int quads = 1 + (arguments.dim + 3) / 4;
  return arguments.carry + 16ul * quads * (gl_WorkGroupID.x * kRows + index);
}

struct Ending {
  Target target;
  float carried_factor;
};

// Finishes row `index` of a leg: into the carry, a partial state or the output. The row's weights
// 2^(score - shift) add up to `total`, and its sums are to be multiplied by `sum_scale`.
Ending ending_of(Task task, Row row, int index, float shift, float total, float sum_scale, bool writes_lse) {
  if (total == 0.0) shift = -kInfinity;
  float carried_scale = 0.0;
  if (part.leg > 0) {
    const vec2 carried = uintBitsToFloat(Bits64(carry_of(index) + 8 * (~part.leg & 1)).bits);
    const float peak = max(shift, carried.x);
    const float own_scale = exp2(shift - shift_for(peak));
    carried_scale = exp2(carried.x - shift_for(peak));
    total = total * own_scale + carried.y * carried_scale;
    sum_scale *= own_scale;
    shift = peak;
  }

  Target target;
  if (!task.is_last_leg) {
    if (writes_lse) Bits64(carry_of(index) + 8 * (part.leg & 1)).bits = floatBitsToUint(vec2(shift, total));
    target = Target(carry_of(index) + 16, kFloat32, 1.0);
  } else if (row.query.first_slot < 0) {
    target = final_target(arguments.result, row.query.row, row.head, shift, total, writes_lse);
  } else {
    const int64_t state = int64_t(row.query.first_slot + task.item.split) * arguments.q_heads + row.head;
    const Normalizer normalizer = normalizer_for(shift, total, -kInfinity);
    if (writes_lse) store_float(advanced(arguments.partial_lse, state, kFloat32), normalizer.lse);
    const uint64_t values = advanced(arguments.partial_values, state * arguments.dim, kFloat32);
    target = Target(values, kFloat32, normalizer.factor);
  }
  const float carried_factor = target.factor * carried_scale;
  target.factor *= sum_scale;
  return Ending(target, carried_factor);
}

void store_sums(Ending ending, int index, int channel, vec4 sums) {
  const Target target = ending.target;
  sums *= target.factor;
  if (part.leg > 0) {
    sums += ending.carried_factor * uintBitsToFloat(Bits128(carry_of(index) + 16 + 4 * channel).bits);
  }
  store_sums(Target(target.address, target.dtype, 1.0), channel, arguments.dim, sums);
}
