// Exact merges of attention states over disjoint keys.
// An LSE of either infinity marks an empty state, whose `out` is ignored. A NaN LSE gives NaN.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "cascadekv/tensor.h"

namespace cascadekv {

/// One of the two states may be float32 beside a 16-bit one.
void merge_state(const State& a, const State& b, const State& result, LseBase lse_base = LseBase::e,
                 const Placement& placement = {});

/// Merges `other` into `state`, in the rows where `mask` (bool [rows]) is true if there is one.
void merge_state_in_place(const State& state, const State& other, const std::optional<Tensor>& mask = {},
                          LseBase lse_base = LseBase::e, const Placement& placement = {});

struct MergeOptions {
  /// int32 or int64 [rows + 1], for ragged input. A row whose range is out of bounds gives NaN.
  std::optional<Tensor> indptr{};
  /// The live rows, as a number or as one element read on the device. Later rows are not written.
  std::variant<std::monostate, std::int64_t, Tensor> num_rows{};
  LseBase lse_base = LseBase::e;
};

/// `states.out` is [rows, sets, heads, dim], or [total, heads, dim] with `indptr`.
void merge_states(const State& states, const State& result, const MergeOptions& options = {},
                  const Placement& placement = {});

}  // namespace cascadekv
