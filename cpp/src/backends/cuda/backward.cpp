#include "backends/cuda/backward.h"

#include <array>

#include "backends/cuda/launchers.h"

namespace cascadekv::cuda {
namespace {

class CudaBackward final : public BackwardExecutor {
 public:
  CudaBackward(const Card& card, PlanMemory& memory, std::span<const TreeToken> tokens, cudaStream_t stream)
      : card_(card), memory_(memory), token_count_(static_cast<int32_t>(tokens.size())) {
    const ContextScope scope(card.index);
    const OutsideCapture outside;
    tokens_ = memory.allocate(scope, std::max(tokens.size_bytes(), sizeof(TreeToken)), stream);
    if (tokens.empty()) return;
    const std::array sections{Section{0, std::as_bytes(tokens)}};
    tokens_->use(scope, stream, [&] { memory.uploader().upload(tokens_->data(), sections, stream); });
  }

  void run(const BackwardArguments& arguments, Stream stream, Allocator* allocator) override {
    const ContextScope scope(card_.index);
    const size_t bytes = sizeof(float) * std::max(token_count_, 1) * arguments.heads.q_heads;
    const std::shared_ptr<void> deltas = (allocator != nullptr ? *allocator : memory_.pool())
                                             .allocate(bytes, {DeviceKind::cuda, card_.index}, stream);
    const BackwardRun run{arguments, reinterpret_cast<const TreeToken*>(tokens_->data()), token_count_,
                          static_cast<float*>(deltas.get())};
    tokens_->use(scope, native(stream), [&] { general::backward(run, {card_, native(stream)}); });
  }

 private:
  const Card& card_;
  PlanMemory& memory_;
  int32_t token_count_;
  std::shared_ptr<Block> tokens_;
};

}  // namespace

std::unique_ptr<BackwardExecutor> make_backward(const Card& card, PlanMemory& memory,
                                                std::span<const TreeToken> tokens, Stream stream) {
  return std::make_unique<CudaBackward>(card, memory, tokens, native(stream));
}

}  // namespace cascadekv::cuda
