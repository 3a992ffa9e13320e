// The backward pass of tree attention. With P = exp(logit - lse), for each visible pair of a query and a key:
//
//   delta = dO . O - dlse        dS = P (dO . V - delta) dlogit/d(q.k)
//   dQ += dS K                   dK += dS Q                   dV += P dO
//
// A task owns a tile of keys for dK and dV, or a tile of queries for dQ, and streams the other side past it.
// So nothing is written twice, and the bits do not depend on the order of tasks. Unless the pass is
// deterministic, a back end may instead let the tasks of keys add to dQ, in any order.
#pragma once

#include <algorithm>

#include "contract/arguments.h"

namespace cascadekv {

/// The tokens of a tree are indexed depth first. So token j is seen by the queries [j, subtree_end).
struct alignas(16) TreeToken {
  int32_t row;  ///< Of the arrays.
  int32_t position;
  int32_t subtree_end;
  int32_t previous;  ///< The token before it in its sequences, or -1.
};

struct BackwardArguments {
  Heads heads;
  int32_t window = kMaxCount;
  float scale = 1;
  float softcap = 0;  ///< 0: none.
  bool is_deterministic = true;
  RowsView q;
  RowsView k;
  RowsView v;
  RowsView sinks;  ///< Optional.
  StateView state;
  StateView grad_state;  ///< Its LSE is optional.
  RowsView grad_q;
  RowsView grad_k;
  RowsView grad_v;
  RowsView grad_sinks;  ///< Optional.
};

/// The tokens of the other side that the tile [begin, end) meets.
struct TreeTile {
  const TreeToken* tokens;
  int32_t begin;
  int32_t end;
  int32_t window;
  int32_t subtree_end = 0;         ///< The last of its tokens'.
  int32_t common_end = kMaxCount;  ///< The first of them. Every token of the tile is an ancestor up to here.
  int32_t lowest_position = kMaxCount;
  int32_t highest_position = 0;

  CASCADEKV_HOST_DEVICE TreeTile(const TreeToken* tokens, int32_t begin, int32_t end, int32_t window)
      : tokens(tokens), begin(begin), end(end), window(window) {
    for (int32_t index = begin; index < end; ++index) {
      const TreeToken token = tokens[index];
      subtree_end = std::max(subtree_end, token.subtree_end);
      common_end = std::min(common_end, token.subtree_end);
      lowest_position = std::min(lowest_position, token.position);
      highest_position = std::max(highest_position, token.position);
    }
  }

  /// For a tile of keys: the first query from `index` on that may see one, or else subtree_end.
  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t query_from(int32_t index) const {
    while (window < kMaxCount && index < subtree_end && tokens[index].position - highest_position >= window) {
      index = tokens[index].subtree_end;
    }
    return index;
  }

  /// For a tile of queries: the next key that one may see, or else -1. Keys come from end - 1 downwards,
  /// first the tile's own tokens and then the ancestors of its first, which include those of the others.
  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t key_below(int32_t index) const {
    if (index > begin) return index - 1;
    const TreeToken token = tokens[index];
    return lowest_position - (token.position - 1) >= window ? -1 : token.previous;
  }
};

}  // namespace cascadekv
