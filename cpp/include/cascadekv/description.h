// What a plan found and what it will do.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cascadekv {

/// A run of keys that some requests have in common, or the private rest of one request.
struct NodeDescription {
  std::int32_t parent;  ///< An earlier node, or -1.
  std::int32_t start;   ///< The position of its first key.
  std::int32_t tokens;
  std::int32_t requests;
  std::int32_t splits;  ///< 0 if it has no work of its own: its children read it, or nobody sees it.
};

struct Description {
  std::vector<NodeDescription> nodes;
  std::int64_t work_items = 0;
  std::int64_t partial_states = 0;       ///< Each is float32 [q_heads, dim].
  std::int64_t bytes_read = 0;           ///< Of K and V in one run, a shared node counted once.
  std::int64_t bytes_read_unshared = 0;  ///< The same if each request read its own keys.
  std::string kernel;   ///< The family that the last run took or, before one, the family planned for.
  std::string variant;  ///< The exact CUDA kernel of the last run.
  /// For partial states. A run borrows it, so plans share it. With a capacity on CUDA: what a graph takes.
  std::int64_t workspace_bytes = 0;
};

/// The kernel that a run took. The strings are static.
struct KernelChoice {
  std::string_view family;
  std::string_view variant{};
  /// Empty, or why the arrays forced a slower family than the one planned for.
  std::string_view fallback_cause{};
};

}  // namespace cascadekv
