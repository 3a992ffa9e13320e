// The epilogue of one row: writes its LSE, and says where its output goes and how to normalize it.
// In both functions the row's weights 2^(logit - shift) add up to `row_sum`, with logits in base 2, and one
// of the threads that share the row `writes_lse`.
#pragma once

#include <cfloat>

#include "backends/cuda/device/rows.cuh"
#include "contract/softmax.h"

namespace cascadekv::cuda {

/// Where a weighted sum of values goes, and the factor that normalizes it.
struct Target {
  void* data;
  DType dtype;
  int64_t offset;
  float factor;
};

/// Finishes a row of the call's output, which is where its sink joins.
__device__ __forceinline__ Target final_target(const Destination& result, int row, int head, float shift,
                                               float row_sum, bool writes_lse) {
  const RowsView& sinks = result.sinks;
  const float sink =
      sinks.data == nullptr ? -kInfinity : incoming_lse(load_float(sinks.data, sinks.dtype, head), 1);
  // The largest finite sinks overflow in base 2. So where the LSE is the sink alone, it is not converted
  // back.
  const float sink_log2 = sink * kLog2E == kInfinity ? FLT_MAX : sink * kLog2E;
  const Normalizer normalizer = normalize(shift, row_sum, sink_log2);
  if (writes_lse && result.lse.data != nullptr) {
    static_cast<float*>(result.lse.data)[result.lse.offset(row, head)] =
        normalizer.lse == sink_log2 ? sink * (kLog2E * result.lse_from_log2)
                                    : normalizer.lse * result.lse_from_log2;
  }
  return {result.out.data, result.out.dtype, result.out.offset(row, head), normalizer.factor};
}

/// Finishes a task's row: into its partial state under split-KV, or into the output if it has no other item.
__device__ __forceinline__ Target target_of(const Run& run, int split, const Row& row, float shift,
                                            float row_sum, bool writes_lse) {
  if (row.query.first_slot == TileQuery::kFinal) {
    return final_target(run.arguments.result, row.query.row, row.head, shift, row_sum, writes_lse);
  }
  const int64_t index = run.partials.index(row.query.first_slot + split, row.head);
  const Normalizer normalizer = normalize(shift, row_sum);
  if (writes_lse) run.partials.lse[index] = normalizer.lse;
  return {run.partials.out, DType::float32, index * run.partials.dim, normalizer.factor};
}

}  // namespace cascadekv::cuda
