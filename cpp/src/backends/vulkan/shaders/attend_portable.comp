// Attention in plain float32 arithmetic, for any dtype, dim, layout and alignment. It uses no subgroup
// operation. A thread owns one key of a step while scoring, and one quad of channels for a share of the keys
// while adding values. K and V go from memory straight into registers. A vec4 of scores holds four rows.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"
#include "tasks.glsl"

// A power of two from 64 up that is no less than the dim.
layout(constant_id = 5) const int kPaddedDim = 128;

const int kStepKeys = kThreads;
const int kQuads = kPaddedDim / 4;
const int kShares = kThreads / kQuads;
const int kRowQuads = kRows / 4;
const int kBatch = 4;  // Loads that are in flight together.
const int kRuns = 8;   // A reduction over the threads goes through this many partial results.

shared vec4 channels[kQuads * kRows];  // The queries, and at the end the sums.
shared vec4 by_key[kRowQuads * kStepKeys];
shared vec4 by_run[kRowQuads * kRuns];
shared uint64_t value_addresses[kStepKeys];
shared Row rows[kRows];
shared Ending endings[kRows];

vec4 peaks[kRowQuads];   // Natural-log.
vec4 totals[kRowQuads];  // Of this thread's keys only.
vec4 sums[kRows];

uvec4 load_cached(PagesView view, uint64_t address, int quad) {
  const int count = arguments.dim - 4 * quad;
  if (count <= 0) return uvec4(0);
  return load_quad_bits(advanced(address, quad * view.quad_stride, kInputType), kInputType, count, kRun > 1);
}

void load_queries(Task task) {
  if (thread_index() < kRows) rows[thread_index()] = row_of(task, thread_index());
  barrier();
  const int dtype = dtype_of(arguments.q);
  for (int index = thread_index(); index < kQuads * kRows; index += kThreads) {
    const Row row = rows[index / kQuads];
    const int quad = index % kQuads;
    const uint64_t address = advanced(address_in(arguments.q, row.query.row, row.head), 4 * quad, dtype);
    channels[quad * kRows + index / kQuads] = load_quad(address, dtype, arguments.dim - 4 * quad);
  }
  barrier();
}

// Leaves the natural-log scores of this thread's key in `by_key`.
void score(Task task, int key, float scale) {
  vec4 products[kRowQuads];
  [[unroll]] for (int four = 0; four < kRowQuads; ++four) products[four] = vec4(0);
  if (key < task.item.key_end) {
    const Place place = place_of(task, key);
    const uint64_t address = address_in(arguments.k, task, place);
    value_addresses[thread_index()] = address_in(arguments.v, task, place);
    [[dont_unroll]] for (int first = 0; 4 * first < arguments.dim; first += kBatch) {
      uvec4 loaded[kBatch];
      [[unroll]] for (int quad = 0; quad < kBatch; ++quad) {
        loaded[quad] = load_cached(arguments.k, address, first + quad);
      }
      [[unroll]] for (int quad = 0; quad < kBatch; ++quad) {
        const vec4 k = widened(loaded[quad], kInputType);
        [[unroll]] for (int row = 0; row < kRows; ++row) {
          products[row / 4][row % 4] += dot(channels[(first + quad) * kRows + row], k);
        }
      }
    }
  }
  [[unroll]] for (int four = 0; four < kRowQuads; ++four) {
    by_key[four * kStepKeys + thread_index()] = products[four] * scale;
  }
  [[dont_unroll]] for (int index = 0; index < task.rows; ++index) {
    const int own = index / 4 * kStepKeys + thread_index();
    const Row row = rows[index];
    by_key[own][index % 4] = sees(row, key) ? edited(by_key[own][index % 4], row, key) : -kInfinity;
  }
}

vec4 combined(vec4 a, vec4 b, bool adds) { return adds ? a + b : max(a, b); }

// Takes the sum or the maximum of `by_key` as far as `by_run`.
void reduce_keys(bool adds) {
  barrier();
  if (thread_index() < kRowQuads * kRuns) {
    const int first = thread_index() / kRuns * kStepKeys + thread_index() % kRuns;
    vec4 result = by_key[first];
    for (int key = kRuns; key < kStepKeys; key += kRuns) result = combined(result, by_key[first + key], adds);
    by_run[thread_index()] = result;
  }
  barrier();
}

vec4 reduced(int four, bool adds) {
  vec4 result = by_run[four * kRuns];
  [[unroll]] for (int run = 1; run < kRuns; ++run) {
    result = combined(result, by_run[four * kRuns + run], adds);
  }
  return result;
}

// Turns the scores in `by_key` into weights.
void weigh() {
  reduce_keys(false);
  [[unroll]] for (int four = 0; four < kRowQuads; ++four) {
    const vec4 raised = max(peaks[four], reduced(four, false));
    const vec4 shifts = mix(raised, vec4(0), equal(raised, vec4(-kInfinity)));
    const int own = four * kStepKeys + thread_index();
    precise const vec4 decays = exp2((peaks[four] - shifts) * kLog2E);
    precise const vec4 weights = exp2((by_key[own] - shifts) * kLog2E);
    by_key[own] = weights;
    peaks[four] = raised;
    totals[four] = totals[four] * decays + weights;
    [[unroll]] for (int row = 0; row < 4; ++row) sums[4 * four + row] *= decays[row];
  }
  barrier();
}

void add_values(int keys) {
  const int share = thread_index() / kQuads;
  [[dont_unroll]] for (int first = share * kBatch; first < keys; first += kShares * kBatch) {
    uvec4 loaded[kBatch];
    [[unroll]] for (int key = 0; key < kBatch; ++key) {
      loaded[key] = uvec4(0);
      if (first + key < keys) {
        loaded[key] = load_cached(arguments.v, value_addresses[first + key], thread_index() % kQuads);
      }
    }
    [[unroll]] for (int key = 0; key < kBatch; ++key) {
      const vec4 v = widened(loaded[key], kInputType);
      [[unroll]] for (int four = 0; four < kRowQuads; ++four) {
        const vec4 weights = by_key[four * kStepKeys + first + key];
        [[unroll]] for (int row = 0; row < 4; ++row) sums[4 * four + row] += weights[row] * v;
      }
    }
  }
  barrier();
}

void finish(Task task) {
  vec4 own_peaks = peaks[0];
  [[unroll]] for (int four = 0; four < kRowQuads; ++four) {
    by_key[four * kStepKeys + thread_index()] = totals[four];
    if (four == thread_index() / 4) own_peaks = peaks[four];
  }
  reduce_keys(true);
  if (thread_index() < task.rows) {
    const int index = thread_index();
    const float shift = own_peaks[index % 4] * kLog2E;
    const float total = reduced(index / 4, true)[index % 4];
    endings[index] =
        ending_of(task, rows[index], index, shift, total, cache_scale(arguments.v_scale, task), true);
  }
  [[dont_unroll]] for (int share = 0; share < kShares; ++share) {
    if (share == thread_index() / kQuads) {
      [[unroll]] for (int row = 0; row < kRows; ++row) {
        const int own = row * kQuads + thread_index() % kQuads;
        channels[own] = share == 0 ? sums[row] : channels[own] + sums[row];
      }
    }
    barrier();
  }
  for (int own = thread_index(); own < task.rows * kQuads; own += kThreads) {
    const int channel = own % kQuads * 4;
    if (channel < arguments.dim) store_sums(endings[own / kQuads], own / kQuads, channel, channels[own]);
  }
}

void main() {
  const Task task = own_task();
  if (task.item.key_begin >= task.item.key_end) return;
  load_queries(task);
  [[unroll]] for (int row = 0; row < kRows; ++row) sums[row] = vec4(0);
  [[unroll]] for (int four = 0; four < kRowQuads; ++four) {
    peaks[four] = vec4(-kInfinity);
    totals[four] = vec4(0);
  }
  const float scale = arguments.scale * cache_scale(arguments.k_scale, task);
  for (int first_key = task.item.key_begin; first_key < task.item.key_end; first_key += kStepKeys) {
    score(task, first_key + thread_index(), scale);
    weigh();
    add_values(min(kStepKeys, task.item.key_end - first_key));
  }
  finish(task);
}
