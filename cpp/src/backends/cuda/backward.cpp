#include "backends/cuda/backward.h"

#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "backends/cuda/families.h"

namespace cascadekv::cuda {
namespace {

constexpr size_t kAlignment = 256;

/// The tasks for one window and shape of heads, in one block with all else that their kernels read.
struct Tables {
  std::shared_ptr<Block> block;
  BackwardRun run{};  ///< With its tables and their sizes.
  int32_t slots = 0;
};

class CudaBackward final : public BackwardExecutor {
 public:
  CudaBackward(const Card& card, PlanMemory& memory, std::span<const TreeToken> tokens)
      : card_(card), memory_(memory), tokens_(tokens.begin(), tokens.end()) {}

  cascadekv::KernelChoice run(const BackwardArguments& arguments, Stream stream,
                              Allocator* allocator) override {
    const ContextScope scope(card_.index);
    const Heads& heads = arguments.heads;
    const BackwardChoice choice = choose_backward(card_, arguments);
    const Tables& tables = tables_for(scope, arguments, choice, native(stream));

    // The workspace has the bounds, the sums of dQ, the records and the slots. The first two start as zeros.
    const BackwardShape& shape = choice.shape;
    const size_t summed_queries = choice.adds_grad_q ? round_up<size_t>(tokens_.size(), shape.query_step) : 0;
    const size_t records_at = kAlignment + sizeof(float) * summed_queries * heads.q_heads * shape.dim;
    const size_t slots_at =
        records_at + round_up(sizeof(QueryRecord) * tokens_.size() * heads.q_heads, kAlignment);
    const size_t slot_bytes = sizeof(float) * heads.kv_heads * 2 * shape.rows * shape.dim;
    const std::shared_ptr<void> workspace =
        (allocator != nullptr ? *allocator : memory_.pool())
            .allocate(slots_at + slot_bytes * tables.slots, {DeviceKind::cuda, card_.index}, stream);
    auto* bytes = static_cast<std::byte*>(workspace.get());

    BackwardRun run = tables.run;
    run.arguments = arguments;
    run.records = reinterpret_cast<QueryRecord*>(bytes + records_at);
    run.slots = reinterpret_cast<float*>(bytes + slots_at);
    if (choice.adds_grad_q) run.grad_q_sums = reinterpret_cast<float*>(bytes + kAlignment);
    if (choice.family != Family::general && heads.dtype == DType::float16) {
      run.bounds = reinterpret_cast<GradientBounds*>(bytes);
    }
    check(cudaMemsetAsync(bytes, 0, records_at, native(stream)), "clear a workspace");
    tables.block->use(scope, native(stream), [&] { backward(choice, run, {card_, native(stream)}); });
    return {name_of(choice.family), {}, choice.fallback_cause};
  }

 private:
  const Tables& tables_for(const ContextScope& scope, const BackwardArguments& arguments,
                           const BackwardChoice& choice, cudaStream_t stream) {
    const Heads& heads = arguments.heads;
    const std::tuple key(choice.family, choice.shape_index, arguments.window, heads.q_heads, heads.kv_heads);
    if (const auto known = tables_.find(key); known != tables_.end()) return known->second;

    KeyTasks planned;
    if (choice.family != Family::general) {
      const int32_t workers = card_.multiprocessors * (choice.family == Family::ampere ? 2 : 1);
      planned = plan_key_tasks(tokens_, arguments.window, heads, choice.shape, workers);
    }
    const std::vector<int32_t> begins = chain_begins(tokens_);
    size_t size = 0;
    const auto section = [&](const auto& table) {
      const std::span bytes = std::as_bytes(std::span(table));
      return Section{std::exchange(size, size + bytes.size()), bytes};
    };
    // The most aligned come first.
    const std::array sections{section(tokens_), section(planned.tasks), section(planned.sums),
                              section(begins)};
    const OutsideCapture outside;
    Tables tables{.block = memory_.allocate(scope, std::max(size, sizeof(TreeToken)), stream),
                  .slots = planned.slots};
    std::byte* data = tables.block->data();
    tables.block->use(scope, stream, [&] { memory_.uploader().upload(data, sections, stream); });
    tables.run.tokens = reinterpret_cast<const TreeToken*>(data);
    tables.run.token_count = static_cast<int32_t>(tokens_.size());
    tables.run.key_tasks = reinterpret_cast<const KeyTask*>(data + sections[1].offset);
    tables.run.key_task_count = static_cast<int32_t>(planned.tasks.size());
    tables.run.key_sums = reinterpret_cast<const KeySum*>(data + sections[2].offset);
    tables.run.key_sum_count = static_cast<int32_t>(planned.sums.size());
    tables.run.chain_begins = reinterpret_cast<const int32_t*>(data + sections[3].offset);
    return tables_.emplace(key, std::move(tables)).first->second;
  }

  const Card& card_;
  PlanMemory& memory_;
  std::vector<TreeToken> tokens_;
  std::map<std::tuple<Family, size_t, int32_t, int32_t, int32_t>, Tables> tables_;
};

}  // namespace

std::unique_ptr<BackwardExecutor> make_backward(const Card& card, PlanMemory& memory,
                                                std::span<const TreeToken> tokens) {
  return std::make_unique<CudaBackward>(card, memory, tokens);
}

}  // namespace cascadekv::cuda
