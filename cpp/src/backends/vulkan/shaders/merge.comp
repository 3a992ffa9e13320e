// The n-way merge. A thread owns one quad of one head. Where that leaves the device short of threads, the
// sets of a row are spread over several `ways`, whose sums meet in a fixed order.
#include "prelude.glsl"
#include "elements.glsl"
#include "views.glsl"
#include "states.glsl"

struct SetsView {
  uint64_t data;
  int64_t row_stride;
  int64_t set_stride;
  int64_t head_stride;
  int dtype_word;
  int padding;
};

layout(binding = 0, scalar) uniform Arguments {
  SetsView values;
  SetsView lse;
  IndexView indptr;
  IndexView live_rows;
  uint64_t listed;
  Destination result;
  float lse_to_log2;
  int heads;
  int dim;
  int sets;
  int ways;
  uint groups_per_row;
}
arguments;

layout(buffer_reference, scalar, buffer_reference_align = 4) readonly buffer MergeRows { ivec3 at[]; };

const int kBatch = 4;  // Loads that are in flight together.

shared float peaks_by_thread[kThreads];
shared float totals_by_thread[kThreads];
shared vec4 sums_by_thread[kThreads];

// Values weighted by 2^(lse - peak).
float peak;
float total;
vec4 sums;

struct SetRange {
  int row;
  int begin;
  int end;
  bool is_valid;
};

SetRange range_of(int index) {
  if (arguments.listed != kNull) {
    const ivec3 listed = MergeRows(guarded(arguments.listed)).at[index];
    return SetRange(listed.x, listed.y, listed.y + listed.z, true);
  }
  if (arguments.indptr.data == kNull) return SetRange(index, 0, arguments.sets, true);
  const int64_t begin = index_at(arguments.indptr, index);
  const int64_t end = index_at(arguments.indptr, index + 1);
  if (begin < 0 || end < begin || end > arguments.sets) return SetRange(index, 0, 0, false);
  return SetRange(index, int(begin), int(end), true);
}

uint64_t address_in(SetsView view, int dtype, int row, int set, int head) {
  return advanced(view.data, row * view.row_stride + set * view.set_stride + head * view.head_stride, dtype);
}

void raise_peak(float candidate) {
  const float raised = max(peak, candidate);
  const float decay = exp2(peak - shift_for(raised));
  peak = raised;
  total *= decay;
  sums *= decay;
}

void merge_own_sets(int index, int first_set, int end, int head, int channel) {
  for (int first = first_set; first < end; first += kBatch * arguments.ways) {
    uvec4 loaded[kBatch];
    float lse[kBatch];
    [[unroll]] for (int turn = 0; turn < kBatch; ++turn) {
      const int set = first + turn * arguments.ways;
      lse[turn] = -kInfinity;
      loaded[turn] = uvec4(0);
      if (set >= end) continue;
      lse[turn] = load_float(address_in(arguments.lse, kFloat32, index, set, head), kFloat32);
      const uint64_t values =
          advanced(address_in(arguments.values, kInputType, index, set, head), channel, kInputType);
      loaded[turn] = load_quad_bits(values, kInputType, arguments.dim - channel, kRun > 1);
    }
    float top = -kInfinity;
    [[unroll]] for (int turn = 0; turn < kBatch; ++turn) {
      lse[turn] = incoming_lse(lse[turn], arguments.lse_to_log2);
      top = max(top, lse[turn]);
    }
    raise_peak(top);
    [[unroll]] for (int turn = 0; turn < kBatch; ++turn) {
      if (lse[turn] == -kInfinity) continue;
      const float weight = exp2(lse[turn] - shift_for(peak));
      total += weight;
      sums += weight * widened(loaded[turn], kInputType);
    }
  }
}

// Leaves the merge of all the ways with the first.
void combine_ways(int across) {
  const int own = thread_index();
  peaks_by_thread[own] = peak;
  barrier();
  float top = -kInfinity;
  for (int other = remainder(own, across); other < kThreads; other += across) {
    top = max(top, peaks_by_thread[other]);
  }
  raise_peak(top);
  totals_by_thread[own] = total;
  sums_by_thread[own] = sums;
  barrier();
  if (own >= across) return;
  for (int other = own + across; other < kThreads; other += across) {
    total += totals_by_thread[other];
    sums += sums_by_thread[other];
  }
}

void main() {
  const int index = int(group_index() / arguments.groups_per_row);
  if (arguments.live_rows.data != kNull && index >= index_at(arguments.live_rows, 0)) return;
  const int across = quotient(kThreads, arguments.ways);
  const int way = quotient(thread_index(), across);
  const uint quad = group_index() % arguments.groups_per_row * across + remainder(thread_index(), across);
  const uint quads_per_head = (arguments.dim + 3) / 4;
  const int head = int(quad / quads_per_head);
  const int channel = int(quad % quads_per_head) * 4;
  const SetRange range = range_of(index);

  peak = -kInfinity;
  total = 0.0;
  sums = vec4(0);
  if (head < arguments.heads) merge_own_sets(index, range.begin + way, range.end, head, channel);
  if (arguments.ways > 1) combine_ways(across);
  if (head >= arguments.heads || way != 0) return;
  if (!range.is_valid) total = kNaN;
  const Target target = final_target(arguments.result, range.row, head, shift_for(peak), total, channel == 0);
  store_sums(target, channel, arguments.dim, sums);
}
