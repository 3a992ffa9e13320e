// The tasks of the tensor-core backward pass for dK and dV.
//
// A tile of keys has one task, unless so many queries see it that its block would finish long after the rest.
// Its queries are then split among several, whose float32 sums a second kernel adds in a fixed order.
#pragma once

#include <span>
#include <vector>

#include "contract/backward.h"

namespace cascadekv::cuda {

/// Tensor cores truncate, by up to 2^-24 of an accumulator for every 16 rows. So a block moves its sums to a
/// slot after this many rows, when they have lost at most 2^-12.
inline constexpr int32_t kBackwardSpanRows = 65536;

/// The queries, and the channels, of a block of BackwardRun::grad_q_sums.
inline constexpr int kGradQBlock = 64;

struct BackwardShape {
  int dim;         ///< Both head dims are padded to it.
  int rows;        ///< The keys or the queries that a block owns.
  int query_step;  ///< The queries in one step of a block that owns keys. It divides `rows`.
  int key_step;    ///< The keys in one step of a block that owns queries.

  /// dK and dV of a wider head do not fit in the registers of one block.
  [[nodiscard]] constexpr int key_slices() const { return dim > 128 ? dim / 128 : 1; }
};

struct KeyTask {
  static constexpr int32_t kNoSlot = -1;

  int32_t first_key;
  int32_t query_begin;  ///< A multiple of query_step.
  int32_t query_end;
  int32_t slot;  ///< For its sums. With kNoSlot, they are the gradients.
  int32_t kv_head;
};

/// A tile whose gradients are the sum of some consecutive slots.
struct KeySum {
  int32_t first_key;
  int32_t first_slot;
  int32_t slots;
};

struct KeyTasks {
  std::vector<KeyTask> tasks;  ///< In the order in which they should start.
  std::vector<KeySum> sums;
  int32_t slots = 0;
};

/// `workers` is how many blocks run at once.
KeyTasks plan_key_tasks(std::span<const TreeToken> tokens, int32_t window, const Heads& heads,
                        const BackwardShape& shape, int32_t workers);

/// For each token, the first of the chain of ancestors that lie directly before it.
std::vector<int32_t> chain_begins(std::span<const TreeToken> tokens);

}  // namespace cascadekv::cuda
