// The merge of any number of states. A thread owns one quad of one head. Where that is too few threads to
// fill the device, the sets of a row are split among several, whose sums are combined in a fixed order.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"

struct SetsView {
  Address data;
  Long row_stride;
  Long set_stride;
  Long head_stride;
  int dtype_word;
  int padding;
};

ARGUMENTS MergeUniforms {
  SetsView values;
  SetsView lse;
  IndexView indptr;
  IndexView live_rows;
  Address listed;
  Destination result;
  float lse_to_natural;
  int heads;
  int dim;
  int sets;
  int splits;
  uint groups_per_row;
}
arguments;

struct MergeRow {
  int row;
  int first_slot;
  int slots;
};

layout(buffer_reference, buffer_reference_align = 4) readonly buffer MergeRows { MergeRow at[]; };

const int kBatch = 4;  // Loads that are in flight together.
// A thread sums this many sets from zero and then adds that sum, which bounds the rounding error of a long
// row.
const int kSetsPerPass = 256;

shared float maxima_by_thread[kThreads];
shared float totals_by_thread[kThreads];
shared vec4 sums_by_thread[kThreads];

// Values weighted by e^(lse - maximum).
float maximum;
float total;
vec4 sums;

struct SetRange {
  int row;
  int begin;
  int end;
  bool is_valid;
};

SetRange range_of(int index) {
  if (!is_null(arguments.listed)) {
    const MergeRow listed = MergeRows(pointer(unhoisted(arguments.listed))).at[index];
    return SetRange(listed.row, listed.first_slot, listed.first_slot + listed.slots, true);
  }
  if (is_null(arguments.indptr.data)) return SetRange(index, 0, arguments.sets, true);
  const Long begin = index_at(arguments.indptr, index);
  const Long end = index_at(arguments.indptr, index + 1);
  if (is_negative(begin) || is_less(end, begin) || is_less(as_long(arguments.sets), end)) {
    return SetRange(index, 0, 0, false);
  }
  return SetRange(index, as_int(begin), as_int(end), true);
}

Address address_in(SetsView view, int dtype, int row, int set, int head) {
  const Long offset = plus(times(row, view.row_stride), times(set, view.set_stride));
  return advanced(view.data, plus(offset, times(head, view.head_stride)), dtype);
}

void raise_maximum(float candidate) {
  const float raised = max(maximum, candidate);
  const float rescale = relative_exp(maximum, shift_for(raised));
  maximum = raised;
  total *= rescale;
  sums *= rescale;
}

void merge_pass(int index, int first_set, int end, int head, int channel) {
  for (int first = first_set; first < end; first += kBatch * arguments.splits) {
    uvec4 loaded[kBatch];
    float lse[kBatch];
    [[unroll]] for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      const int set = first + in_batch * arguments.splits;
      lse[in_batch] = -kInfinity;
      loaded[in_batch] = uvec4(0);
      if (set >= end) continue;
      lse[in_batch] = load_float(address_in(arguments.lse, kFloat32, index, set, head), kFloat32);
      const Address values =
          advanced(address_in(arguments.values, kInputType, index, set, head), channel, kInputType);
      loaded[in_batch] = load_quad_bits(values, kInputType, arguments.dim - channel, kVectorWidth > 1);
    }
    float highest = -kInfinity;
    [[unroll]] for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      lse[in_batch] = incoming_lse(lse[in_batch], arguments.lse_to_natural);
      highest = max(highest, lse[in_batch]);
    }
    raise_maximum(highest);
    [[unroll]] for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      if (is_minus_infinity(lse[in_batch])) continue;
      const float weight = relative_exp(lse[in_batch], shift_for(maximum));
      total += weight;
      sums += weight * widened(loaded[in_batch], kInputType);
    }
  }
}

// Between passes, the state so far waits in shared memory, where it takes no registers.
void merge_own_sets(int index, int first_set, int end, int head, int channel) {
  const int own = thread_index();
  const int pass_sets = kSetsPerPass * arguments.splits;
  for (int first = first_set; first < end; first += pass_sets) {
    merge_pass(index, first, min(end, first + pass_sets), head, channel);
    if (first > first_set) {
      // The pass started from the earlier maximum, so its own is no lower.
      const float rescale = relative_exp(maxima_by_thread[own], shift_for(maximum));
      total += rescale * totals_by_thread[own];
      sums += rescale * sums_by_thread[own];
    }
    if (first + pass_sets < end) {
      maxima_by_thread[own] = maximum;
      totals_by_thread[own] = total;
      sums_by_thread[own] = sums;
      total = 0.0;
      sums = vec4(0);
    }
  }
}

// Leaves the merge of all splits in the threads of the first.
void combine_splits(int threads_per_split) {
  const int own = thread_index();
  maxima_by_thread[own] = maximum;
  barrier();
  float highest = -kInfinity;
  for (int other = remainder(own, threads_per_split); other < kThreads; other += threads_per_split) {
    highest = max(highest, maxima_by_thread[other]);
  }
  raise_maximum(highest);
  totals_by_thread[own] = total;
  sums_by_thread[own] = sums;
  barrier();
  if (own >= threads_per_split) return;
  for (int other = own + threads_per_split; other < kThreads; other += threads_per_split) {
    total += totals_by_thread[other];
    sums += sums_by_thread[other];
  }
}

void main() {
  const int index = int(group_index() / arguments.groups_per_row);
  if (!is_null(arguments.live_rows.data) && !is_less(as_long(index), index_at(arguments.live_rows, 0))) {
    return;
  }
  const int threads_per_split = quotient(kThreads, arguments.splits);
  const int split = quotient(thread_index(), threads_per_split);
  const uint first_quad = group_index() % arguments.groups_per_row * threads_per_split;
  const uint quad = first_quad + remainder(thread_index(), threads_per_split);
  const uint quads_per_head = (arguments.dim + 3) / 4;
  const int head = int(quad / quads_per_head);
  const int channel = int(quad % quads_per_head) * 4;
  const SetRange range = range_of(index);

  maximum = -kInfinity;
  total = 0.0;
  sums = vec4(0);
  if (head < arguments.heads) merge_own_sets(index, range.begin + split, range.end, head, channel);
  if (arguments.splits > 1) combine_splits(threads_per_split);
  if (head >= arguments.heads || split != 0) return;
  if (!range.is_valid) total = kNaN;
  const float shift = shift_for(maximum);
  const Target target = final_target(arguments.result, range.row, head, shift, total, channel == 0);
  store_sums(target, channel, arguments.dim, sums);
}
