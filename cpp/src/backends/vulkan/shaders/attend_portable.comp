// Attention in plain float32 arithmetic, for any dtype, dim, layout and alignment. It uses no subgroup
// operation. In Q K^T a thread owns one key of a step, and in P V one quad of channels for one group of the
// keys. K and V go from memory straight into registers. A vec4 of logits holds four rows.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"
#include "tasks.glsl"

// Of V: a power of two from 64 up.
layout(constant_id = 5) const int kPaddedDim = 128;
// Of Q and K, padded to a multiple of 16 that is no less.
layout(constant_id = 6) const int kQkDim = 128;

const int kStepKeys = kThreads;
const int kQuads = kPaddedDim / 4;
const int kQkQuads = kQkDim / 4;
const int kKeyGroups = kThreads / kQuads;
const int kRowQuads = kRows / 4;
const int kBatch = 4;           // Loads that are in flight together.
const int kPartialResults = 8;  // A reduction over the threads goes through this many.

shared vec4 channels[kQkQuads * kRows];     // The queries, and at the end the sums.
shared vec4 by_key[kRowQuads * kStepKeys];  // First logits, then softmax weights.
shared vec4 partial_results[kRowQuads * kPartialResults];
shared Address value_addresses[kStepKeys];
shared Row rows[kRows];
shared Epilogue epilogues[kRows];

vec4 maxima[kRowQuads];
vec4 totals[kRowQuads];  // Of this thread's keys only.
vec4 sums[kRows];

uvec4 load_cached(PagesView view, int dim, Address address, int quad) {
  const int count = dim - 4 * quad;
  if (count <= 0) return uvec4(0);
  address = advanced(address, times(quad, view.quad_stride), kInputType);
  return load_quad_bits(address, kInputType, count, kVectorWidth > 1);
}

void load_queries(Task task) {
  if (thread_index() < kRows) rows[thread_index()] = row_of(task, thread_index());
  barrier();
  const int dtype = dtype_of(arguments.q);
  for (int index = thread_index(); index < kQkQuads * kRows; index += kThreads) {
    const Row row = rows[index / kQkQuads];
    const int quad = index % kQkQuads;
    const Address address = advanced(address_in(arguments.q, row.query.row, row.head), 4 * quad, dtype);
    channels[quad * kRows + index / kQkQuads] = load_quad(address, dtype, arguments.qk_dim - 4 * quad);
  }
  barrier();
}

// Leaves the logits of this thread's key in `by_key`.
void compute_logits(Task task, int key, float scale) {
  vec4 products[kRowQuads];
  [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) products[row_quad] = vec4(0);
  if (key < task.item.key_end) {
    const KeyLocation location = locate_key(task, key);
    const Address address = address_in(arguments.k, task, location);
    value_addresses[thread_index()] = address_in(arguments.v, task, location);
    [[dont_unroll]] for (int first = 0; 4 * first < arguments.qk_dim; first += kBatch) {
      uvec4 loaded[kBatch];
      [[unroll]] for (int quad = 0; quad < kBatch; ++quad) {
        loaded[quad] = load_cached(arguments.k, arguments.qk_dim, address, first + quad);
      }
      [[unroll]] for (int quad = 0; quad < kBatch; ++quad) {
        const vec4 k = widened(loaded[quad], kInputType);
        [[unroll]] for (int row = 0; row < kRows; ++row) {
          products[row / 4][row % 4] += dot(channels[(first + quad) * kRows + row], k);
        }
      }
    }
  }
  [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) {
    by_key[row_quad * kStepKeys + thread_index()] = products[row_quad] * scale;
  }
  [[dont_unroll]] for (int index = 0; index < task.rows; ++index) {
    const int own = index / 4 * kStepKeys + thread_index();
    const Row row = rows[index];
    const float logit = by_key[own][index % 4];
    by_key[own][index % 4] = is_visible(row, key) ? cap_and_mask(logit, row, key) : -kInfinity;
  }
}

vec4 combined(vec4 a, vec4 b, bool adds) { return adds ? a + b : max(a, b); }

// Reduces `by_key` to `partial_results`, by sum or by maximum. reduced() finishes the reduction.
void reduce_keys(bool adds) {
  barrier();
  if (thread_index() < kRowQuads * kPartialResults) {
    const int first = thread_index() / kPartialResults * kStepKeys + thread_index() % kPartialResults;
    vec4 result = by_key[first];
    for (int key = kPartialResults; key < kStepKeys; key += kPartialResults) {
      result = combined(result, by_key[first + key], adds);
    }
    partial_results[thread_index()] = result;
  }
  barrier();
}

vec4 reduced(int row_quad, bool adds) {
  vec4 result = partial_results[row_quad * kPartialResults];
  [[unroll]] for (int index = 1; index < kPartialResults; ++index) {
    result = combined(result, partial_results[row_quad * kPartialResults + index], adds);
  }
  return result;
}

// Turns the logits in `by_key` into weights, and rescales the sums to the new running maxima.
void online_softmax() {
  reduce_keys(false);
  [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) {
    const vec4 raised = max(maxima[row_quad], reduced(row_quad, false));
    const vec4 shifts = mix(raised, vec4(0), is_minus_infinity(raised));
    const int own = row_quad * kStepKeys + thread_index();
    precise const vec4 rescales = exp2_or_nan((maxima[row_quad] - shifts) * kLog2E);
    precise const vec4 weights = exp2_or_nan((by_key[own] - shifts) * kLog2E);
    by_key[own] = weights;
    maxima[row_quad] = raised;
    totals[row_quad] = totals[row_quad] * rescales + weights;
    [[unroll]] for (int row = 0; row < 4; ++row) sums[4 * row_quad + row] *= rescales[row];
  }
  barrier();
}

void accumulate_values(int keys) {
  const int key_group = thread_index() / kQuads;
  [[dont_unroll]] for (int first = key_group * kBatch; first < keys; first += kKeyGroups * kBatch) {
    uvec4 loaded[kBatch];
    [[unroll]] for (int key = 0; key < kBatch; ++key) {
      loaded[key] = uvec4(0);
      if (first + key < keys) {
        const Address address = value_addresses[first + key];
        loaded[key] = load_cached(arguments.v, arguments.v_dim, address, thread_index() % kQuads);
      }
    }
    [[unroll]] for (int key = 0; key < kBatch; ++key) {
      const vec4 v = widened(loaded[key], kInputType);
      [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) {
        const vec4 weights = by_key[row_quad * kStepKeys + first + key];
        [[unroll]] for (int row = 0; row < 4; ++row) sums[4 * row_quad + row] += weights[row] * v;
      }
    }
  }
  barrier();
}

void finish(Task task) {
  vec4 own_maxima = maxima[0];
  [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) {
    by_key[row_quad * kStepKeys + thread_index()] = totals[row_quad];
    if (row_quad == thread_index() / 4) own_maxima = maxima[row_quad];
  }
  reduce_keys(true);
  if (thread_index() < task.rows) {
    const int index = thread_index();
    const float shift = own_maxima[index % 4];
    const float total = reduced(index / 4, true)[index % 4];
    epilogues[index] = epilogue_of(task, rows[index], index, shift, total, 1.0, true);
  }
  [[dont_unroll]] for (int key_group = 0; key_group < kKeyGroups; ++key_group) {
    if (key_group == thread_index() / kQuads) {
      [[unroll]] for (int row = 0; row < kRows; ++row) {
        const int own = row * kQuads + thread_index() % kQuads;
        channels[own] = key_group == 0 ? sums[row] : channels[own] + sums[row];
      }
    }
    barrier();
  }
  for (int own = thread_index(); own < task.rows * kQuads; own += kThreads) {
    const int channel = own % kQuads * 4;
    const int index = own / kQuads;
    if (channel < arguments.v_dim) store_sums(epilogues[index], index, channel, channels[own]);
  }
}

void main() {
  const Task task = own_task();
  if (task.item.key_begin >= task.item.key_end) return;
  load_queries(task);
  [[unroll]] for (int row = 0; row < kRows; ++row) sums[row] = vec4(0);
  [[unroll]] for (int row_quad = 0; row_quad < kRowQuads; ++row_quad) {
    maxima[row_quad] = vec4(-kInfinity);
    totals[row_quad] = vec4(0);
  }
  const float scale = logit_scale(task);
  for (int first_key = task.item.key_begin; first_key < task.item.key_end; first_key += kStepKeys) {
    compute_logits(task, first_key + thread_index(), scale);
    online_softmax();
    accumulate_values(min(kStepKeys, task.item.key_end - first_key));
  }
  finish(task);
}
