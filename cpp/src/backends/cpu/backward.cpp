#include "backends/cpu/backward.h"

#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/thread_pool.h"
#include "contract/softmax.h"

namespace cascadekv::cpu {
namespace {

constexpr int32_t kRowsPerDeltaTask = 64;

class CpuBackward final : public BackwardExecutor {
 public:
  CpuBackward(const Kernels& kernels, std::span<const TreeToken> tokens)
      : kernels_(kernels),
        tokens_(tokens.begin(), tokens.end()),
        rows_(static_cast<int32_t>(tokens.size())) {}

  KernelChoice run(const BackwardArguments& arguments, Stream /*stream*/, Allocator* /*allocator*/) override {
    const Heads& heads = arguments.heads;
    const std::vector<float> deltas = deltas_of(arguments);
    const BackwardRun run{arguments, tokens_, deltas.data()};
    const int64_t queries = int64_t{rows_} * heads.group();
    const int64_t key_tiles = ceil_div(rows_, kBackwardTileRows);
    const int64_t tiles = key_tiles + ceil_div<int64_t>(queries, kBackwardTileRows);
    // The costly tasks tend to come first: early keys, and then late queries.
    parallel_for(tiles * heads.kv_heads, [&](int64_t task) {
      const int64_t tile = task / heads.kv_heads;
      const bool owns_keys = tile < key_tiles;
      const int64_t first = (owns_keys ? tile : tiles - 1 - tile) * kBackwardTileRows;
      const int64_t count = std::min<int64_t>(kBackwardTileRows, (owns_keys ? rows_ : queries) - first);
      (owns_keys ? kernels_.key_gradients : kernels_.query_gradients)(
          run, static_cast<int32_t>(task % heads.kv_heads), first, static_cast<int32_t>(count));
    });
    if (arguments.grad_sinks.data != nullptr) {
      parallel_for(heads.q_heads,
                   [&](int64_t head) { store_sink_gradient(run, static_cast<int32_t>(head)); });
    }
    return {kernels_.name};
  }

 private:
  [[nodiscard]] std::vector<float> deltas_of(const BackwardArguments& arguments) const {
    const int32_t q_heads = arguments.heads.q_heads;
    std::vector<float> deltas(static_cast<size_t>(rows_) * q_heads);
    parallel_for(ceil_div(rows_, kRowsPerDeltaTask), [&](int64_t task) {
      const auto first = static_cast<int32_t>(task * kRowsPerDeltaTask);
      for (int32_t row = first; row < std::min(rows_, first + kRowsPerDeltaTask); ++row) {
        for (int32_t head = 0; head < q_heads; ++head) {
          deltas[int64_t{row} * q_heads + head] = delta_of(arguments, row, head);
        }
      }
    });
    return deltas;
  }

  [[nodiscard]] float delta_of(const BackwardArguments& arguments, int32_t row, int32_t head) const {
    const int32_t dim = arguments.heads.v_dim;
    const auto widened = [&](const RowsView& rows) {
      std::array<float, kMaxVDim> floats;
      std::fill_n(floats.begin(), dim, 0.0F);
      kernels_.accumulate(floats.data(), row_address(rows, row, head), rows.dtype, 1, dim);
      return floats;
    };
    const auto out = widened(arguments.state.out);
    const auto grad_out = widened(arguments.grad_state.out);
    const RowsView& grad_lse = arguments.grad_state.lse;
    return std::transform_reduce(out.begin(), out.begin() + dim, grad_out.begin(),
                                 grad_lse.data == nullptr ? 0.0F : -lse_at(grad_lse, row, head));
  }

  /// A sink is a key whose value is 0, so its dS is -P delta.
  void store_sink_gradient(const BackwardRun& run, int32_t head) const {
    const BackwardArguments& arguments = run.arguments;
    const float sink = incoming_lse(load_float(arguments.sinks.data, arguments.sinks.dtype, head), 1);
    double sum = 0;
    for (int32_t row = 0; row < rows_; ++row) {
      sum -= std::exp(sink - lse_at(arguments.state.lse, row, head)) *
             run.deltas[int64_t{row} * arguments.heads.q_heads + head];
    }
    const auto gradient = static_cast<float>(sum);
    kernels_.narrow(row_address(arguments.grad_sinks, 0, head), arguments.grad_sinks.dtype, &gradient, 1, 1);
  }

  const Kernels& kernels_;
  std::vector<TreeToken> tokens_;
  int32_t rows_;
};

}  // namespace

std::unique_ptr<BackwardExecutor> make_backward(const Kernels& kernels, std::span<const TreeToken> tokens) {
  return std::make_unique<CpuBackward>(kernels, tokens);
}

}  // namespace cascadekv::cpu
