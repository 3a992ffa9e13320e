// The tasks of the tensor-core backward pass for dK and dV. Each is run for every KV head.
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

struct BackwardShape {
  int dim;         ///< Both head dims are padded to it.
  int warpgroups;  ///< Each owns 64 rows.
  int columns;     ///< The rows of the other side in one step.

  [[nodiscard]] constexpr int rows() const { return 64 * warpgroups; }
  /// dK and dV of a wider head do not fit in the registers of one block.
  [[nodiscard]] constexpr int key_slices() const { return dim > 128 ? dim / 128 : 1; }
  /// Two owned arrays, and a double buffer of the two streamed ones and of a record for each column.
  [[nodiscard]] constexpr int shared_bytes() const {
    return round_up(2 * 2 * dim * (rows() + 2 * columns) + 2 * 16 * columns, 1024);
  }
};

struct alignas(16) KeyTask {
  static constexpr int32_t kNoSlot = -1;

  int32_t first_key;
  int32_t query_begin;
  int32_t query_end;
  int32_t slot;  ///< For its sums. With kNoSlot, they are the gradients.
};

/// A tile whose gradients are the sum of some consecutive slots.
struct KeySum {
  int32_t first_key;
  int32_t first_slot;
  int32_t slots;
};

struct KeyTasks {
  std::vector<KeyTask> tasks;  ///< The most costly first.
  std::vector<KeySum> sums;
  int32_t slots = 0;
};

/// `workers` is how many blocks run at once.
KeyTasks plan_key_tasks(std::span<const TreeToken> tokens, int32_t window, const Heads& heads,
                        const BackwardShape& shape, int32_t workers);

/// For each token, the first of the chain of ancestors that lie directly before it.
std::vector<int32_t> chain_begins(std::span<const TreeToken> tokens);

}  // namespace cascadekv::cuda
