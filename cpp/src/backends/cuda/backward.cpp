#include "backends/cuda/backward.h"

#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "backends/cuda/families.h"

namespace cascadekv::cuda {
namespace {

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

    const size_t slots_at = sizeof(GradientBounds) + sizeof(QueryRecord) * tokens_.size() * heads.q_heads;
    const size_t slot_bytes = sizeof(float) * heads.kv_heads * 2 * choice.shape.rows() * choice.shape.dim;
    const std::shared_ptr<void> workspace =
        (allocator != nullptr ? *allocator : memory_.pool())
            .allocate(slots_at + slot_bytes * tables.slots, {DeviceKind::cuda, card_.index}, stream);
    auto* bytes = static_cast<std::byte*>(workspace.get());

    BackwardRun run = tables.run;
    run.arguments = arguments;
    run.records = reinterpret_cast<QueryRecord*>(bytes + sizeof(GradientBounds));
    run.slots = reinterpret_cast<float*>(bytes + slots_at);
    if (choice.family != Family::general && heads.dtype == DType::float16) {
      run.bounds = reinterpret_cast<GradientBounds*>(bytes);
      check(cudaMemsetAsync(bytes, 0, sizeof(GradientBounds), native(stream)), "clear a workspace");
    }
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
      const int32_t workers = card_.multiprocessors * 2 / choice.shape.warpgroups;  // As registers allow.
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
