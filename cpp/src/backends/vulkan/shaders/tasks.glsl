// What both attention shaders do around their arithmetic: find a task's rows and keys, cap and mask its
// logits, and write its rows. A workgroup runs one pass of one task. A long task has several passes, each in
// a dispatch of its own, and a pass leaves its online softmax state in the carry buffer for the next.

layout(constant_id = 4) const int kRows = 16;

const float kHiddenBias = -1e38;  // An additive mask at or below this hides its key.

struct HeadSlicing {
  int group;
  int per_group;
  int width;
  int count;
};

ARGUMENTS AttendUniforms {
  RowsView q;
  PagesView k;
  PagesView v;
  HeadScales k_scale;
  HeadScales v_scale;
  RowsView mask;
  Long mask_columns;
  Address alibi_slopes;
  Destination result;
  Address items;
  Address queries;
  Address pages;
  Address partial_out;
  Address partial_lse;
  Address carry;
  HeadSlicing slicing;
  int q_heads;
  int qk_dim;
  int v_dim;
  int page_size;
  int pass_keys;
  float scale;  // Times scale_factor, a power of two.
  float scale_factor;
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

layout(buffer_reference, buffer_reference_align = 16) readonly buffer WorkItems { WorkItem at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly buffer TileQueries { TileQuery at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly buffer PageIds { int at[]; };

struct Task {
  WorkItem item;  // With the keys of this pass only, which may be none.
  bool is_last_pass;
  int kv_head;
  int first_head;
  int heads;
  int rows;
};

Task own_task() {
  const HeadSlicing slicing = arguments.slicing;
  const int index = int(group_index());
  WorkItem item = WorkItems(pointer(arguments.items)).at[quotient(index, slicing.count)];
  int slice = index - item.band_begin * slicing.count;
  if (item.band_size > 1) {
    const int in_band = remainder(slice, item.band_size);
    slice = quotient(slice, item.band_size);
    item = WorkItems(pointer(arguments.items)).at[item.band_begin + in_band];
  }
  item.key_begin += dispatch.pass * arguments.pass_keys;
  const bool is_last_pass = item.key_end - item.key_begin <= arguments.pass_keys;
  if (!is_last_pass) item.key_end = item.key_begin + arguments.pass_keys;

  const int kv_head = quotient(slice, slicing.per_group);
  const int skipped = remainder(slice, slicing.per_group) * slicing.width;
  const int heads = min(slicing.group - skipped, slicing.width);
  return Task(item, is_last_pass, kv_head, kv_head * slicing.group + skipped, heads, item.queries * heads);
}

// One query for one head. Its visible interval is narrowed to the pass's keys.
struct Row {
  TileQuery query;
  int head;
};

// An index past the task's last row repeats that row.
Row row_of(Task task, int index) {
  index = min(index, task.rows - 1);
  TileQuery query = TileQueries(pointer(arguments.queries)).at[task.item.first_query + quotient(index, task.heads)];
  query.visible_begin = max(query.visible_begin, task.item.key_begin);
  query.visible_end = min(query.visible_end, task.item.key_end);
  return Row(query, task.first_head + remainder(index, task.heads));
}

struct KeyLocation {
  int page;
  int slot;
};

// A key past the pass's last repeats that key, so that loading it needs no branch.
KeyLocation locate_key(Task task, int key) {
  key = min(key, task.item.key_end - 1);
  const int page = PageIds(pointer(arguments.pages)).at[task.item.first_page + quotient(key, arguments.page_size)];
  return KeyLocation(page, remainder(key, arguments.page_size));
}

Address address_in(PagesView view, Task task, KeyLocation location) {
  return address_in(view, kInputType, as_long(location.page), location.slot, task.kv_head);
}

float cache_scale(HeadScales scales, Task task) {
  return kInputType == kFloat8 ? scale_of(scales, task.kv_head) : 1.0;
}

// What turns q.k into a logit.
float logit_scale(Task task) {
  precise const float scale = arguments.scale * cache_scale(arguments.k_scale, task) * arguments.scale_factor;
  return scale;
}

// cap * tanh(logit / cap). GLSL's own tanh may overflow, and loses the low bits of a small result.
float soft_capped(float logit) {
  const float x = logit / arguments.softcap;
  const float square = x * x;
  if (square < 0.04) return logit * (1.0 - square * (1.0 / 3 - square * (2.0 / 15 - square * (17.0 / 315))));
  const float rest = exp2_or_nan(-2.0 * kLog2E * abs(x));
  return (x < 0.0 ? -arguments.softcap : arguments.softcap) * (1.0 - rest) / (1.0 + rest);
}

bool is_visible(Row row, int key) { return key >= row.query.visible_begin && key < row.query.visible_end; }

// Applies the soft cap, ALiBi and the mask, for a key in the row's visible interval.
float cap_and_mask(float logit, Row row, int key) {
  if (arguments.softcap != 0.0) logit = soft_capped(logit);
  if (!is_null(arguments.alibi_slopes)) {
    const float slope = load_float(advanced(unhoisted(arguments.alibi_slopes), row.head, kFloat32), kFloat32);
    logit += slope * float(key - row.query.position);
  }
  const Long column = plus(arguments.mask_columns, key - row.query.request_end);
  if (is_negative(column)) return logit;
  const int dtype = dtype_of(arguments.mask);
  const Address address = advanced(address_in(arguments.mask, row.query.row, row.head), column, dtype);
  if (dtype == kBool) return load_bits(address, 1) != 0 ? logit : -kInfinity;
  const float bias = load_float(address, dtype);
  return bias <= kHiddenBias ? -kInfinity : logit + bias;
}

// A row's carry is a vec4 with the shift and total of the last even pass and of the last odd one, so that a
// pass never overwrites what its other threads still read. The row's sums follow.
Address carry_of(int index) {
  const int quads = 1 + (arguments.v_dim + 3) / 4;
  return plus(arguments.carry, times(16 * quads, int(gl_WorkGroupID.x) * kRows + index));
}

// A row is written as (sums * target.factor + carried sums * carried_factor) * v_scale. An extreme v_scale
// could underflow if it were part of the factors.
struct Epilogue {
  Target target;
  float carried_factor;
  float v_scale;
};

// Finishes row `index` of a pass: into the carry, a partial state or the output. The row's weights
// e^(logit - shift) add up to `total`, and its sums are to be multiplied by `sum_scale`.
Epilogue epilogue_of(Task task, Row row, int index, float shift, float total, float sum_scale,
                     bool writes_lse) {
  if (is_zero(total)) {
    shift = -kInfinity;
  } else if (is_infinite(shift)) {
    total = kNaN;  // The logits have overflowed, and an infinite LSE would pass for an empty state.
  }
  float carried_scale = 0.0;
  if (dispatch.pass > 0) {
    const Address other_half = plus(carry_of(index), 8 * (~dispatch.pass & 1));
    const vec2 carried = uintBitsToFloat(Bits64(pointer(other_half)).bits);
    const float maximum = max(shift, carried.x);
    const float own_scale = relative_exp(shift, shift_for(maximum));
    carried_scale = relative_exp(carried.x, shift_for(maximum));
    total = total * own_scale + carried.y * carried_scale;
    sum_scale *= own_scale;
    shift = maximum;
  }

  Target target;
  if (!task.is_last_pass) {
    const Address own_half = plus(carry_of(index), 8 * (dispatch.pass & 1));
    if (writes_lse) Bits64(pointer(own_half)).bits = floatBitsToUint(vec2(shift, total));
    target = Target(plus(carry_of(index), 16), kFloat32, 1.0);
  } else if (row.query.first_slot < 0) {
    target = final_target(arguments.result, row.query.row, row.head, shift, total, writes_lse);
  } else {
    const Long state = plus(times(row.query.first_slot + task.item.split, arguments.q_heads), row.head);
    const Normalizer normalizer = normalizer_for(shift, total, -kInfinity);
    if (writes_lse) store_float(advanced(arguments.partial_lse, state, kFloat32), normalizer.lse);
    const Address values = advanced(arguments.partial_out, times(arguments.v_dim, state), kFloat32);
    target = Target(values, kFloat32, normalizer.factor);
  }
  const float carried_factor = target.factor * carried_scale;
  target.factor *= sum_scale;
  return Epilogue(target, carried_factor, task.is_last_pass ? cache_scale(arguments.v_scale, task) : 1.0);
}

vec4 with_v_scale(Epilogue epilogue, vec4 normalized) {
  if (kInputType != kFloat8) return normalized;
  precise const vec4 scaled = normalized * epilogue.v_scale;
  return scaled;
}

void store_sums(Epilogue epilogue, int index, int channel, vec4 sums) {
  const Target target = epilogue.target;
  sums *= target.factor;
  if (dispatch.pass > 0) {
    const Address carried = plus(carry_of(index), 16 + 4 * channel);
    sums += epilogue.carried_factor * uintBitsToFloat(Bits128(pointer(carried)).bits);
  }
  sums = with_v_scale(epilogue, sums);
  store_sums(Target(target.address, target.dtype, 1.0), channel, arguments.v_dim, sums);
}
