// A plan's workspace of partial states.
#pragma once

#include "contract/arguments.h"

namespace cascadekv {

struct Partials {
  float* out = nullptr;  ///< [slots, heads, dim], normalized.
  float* lse = nullptr;  ///< [slots, heads], in a base of the back end's choice.
  int32_t slots = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  bool is_invariant = false;

  static int64_t floats_for(int32_t slots, const Heads& heads) {
    return int64_t{slots} * heads.q_heads * (heads.v_dim + 1);
  }
  static Partials over(float* memory, int32_t slots, const Heads& heads) {
    float* lse = memory + int64_t{slots} * heads.q_heads * heads.v_dim;
    return {memory, lse, slots, heads.q_heads, heads.v_dim, heads.is_invariant};
  }

  [[nodiscard]] CASCADEKV_HOST_DEVICE int64_t index(int32_t slot, int32_t head) const {
    return int64_t{slot} * heads + head;
  }

  /// The merge that finishes a run.
  [[nodiscard]] MergeArguments merge(const MergeRow* rows, int32_t count, const Destination& result) const {
    MergeArguments arguments;
    arguments.values = {.data = out, .set_stride = int64_t{heads} * dim, .head_stride = dim};
    arguments.lse = {.data = lse, .set_stride = heads, .head_stride = 1};
    arguments.rows = count;
    arguments.heads = heads;
    arguments.dim = dim;
    arguments.sets = slots;
    arguments.listed = rows;
    arguments.is_invariant = is_invariant;
    arguments.result = result;
    return arguments;
  }
};

}  // namespace cascadekv
