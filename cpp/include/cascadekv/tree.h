// Causal attention over a tree of tokens, and its gradients: training on sequences that share prefixes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cascadekv/attention.h"

namespace cascadekv {

class TreeState;

/// Node i has lengths[i] tokens, and follows node parents[i], which is below i, or -1 for a root. Tokens lie
/// node after node. A token sees its node up to itself, and all the node's ancestors.
/// A tree keeps the plans that its calls make, so that they serve every layer. Copies share them.
class Tree {
 public:
  Tree(std::span<const std::int32_t> lengths, std::span<const std::int32_t> parents);

  /// Of each token, in its sequences.
  [[nodiscard]] std::vector<std::int32_t> positions() const;

 private:
  friend class TreeState;
  std::shared_ptr<TreeState> state_;
};

/// As their namesakes in PlanOptions and RunOptions.
struct TreeOptions {
  std::optional<std::int64_t> window{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  std::optional<Tensor> sinks{};
  Allocator* allocator = nullptr;
  /// Without it, Hopper's backward pass is faster, and the last bits of dQ vary from run to run.
  bool deterministic = true;
};

/// q, k and v are [tokens, heads, dim], of one dtype.
KernelChoice tree_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tree& tree,
                            const Output& output, const TreeOptions& options = {},
                            const Placement& placement = {});

/// Each has the shape of its input, in that dtype or float32.
struct Gradients {
  Tensor q;
  Tensor k;
  Tensor v;
  std::optional<Tensor> sinks{};  ///< Needs TreeOptions::sinks.
};

/// Writes the gradients of a loss whose gradient in tree_attention's output, and optionally in its LSE, is
/// `grad_output`. `state` is that call's result, and the options are its own.
/// Vulkan has no backward pass, and a CUDA graph cannot capture one.
KernelChoice tree_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tree& tree,
                                     const State& state, const Output& grad_output,
                                     const Gradients& gradients, const TreeOptions& options = {},
                                     const Placement& placement = {});

}  // namespace cascadekv
