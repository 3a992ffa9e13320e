// The backward pass for sm_90a. One warpgroup walks the tree and gathers the streamed tiles, and two
// multiply, each for 64 of the block's rows.
#include "backends/cuda/device/gradient_tile.cuh"
#include "backends/cuda/hopper/barriers.cuh"
#include "backends/cuda/hopper/grad_q.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {
namespace {

constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
constexpr int kConsumerRegisters = 240;
constexpr int kProducerRegisters = 24;

/// What a block sums.
enum class Sums : std::uint8_t { grad_q, grad_kv, all };

__device__ __forceinline__ void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers * kWarpgroupThreads) : "memory");
}

template <typename Traits, Sums kSums>
struct GradientBlock {
  static constexpr bool kOwnsKeys = kSums != Sums::grad_q;
  static constexpr bool kAddsGradQ = kSums == Sums::all;
  using Tile = GradientTile<Traits, kOwnsKeys>;
  using Operand = PackedFragment<Tile::kColumns>;
  static constexpr DType kDType = Traits::kDType;
  using Adder = GradQ<kDType, Tile>;
  using AdderStorage = std::array<typename Adder::Storage, kAddsGradQ ? 1 : 0>;
  /// As many as fit beside 1 KB of small things.
  static constexpr int kStages = std::min<int>(
      3, (kMaxSharedBytes - 1024 - kConsumers * sizeof(typename Tile::Kept) - sizeof(AdderStorage)) /
             (sizeof(typename Tile::Streamed) + sizeof(typename Tile::Records)));

  struct SharedStorage {
    typename Tile::Kept kept[kConsumers];
    typename Tile::Streamed streamed[kStages];
    AdderStorage grad_q;
    typename Tile::Records records[kStages];
    TreeStep steps[kStages];
    Pipeline<kStages> pipeline;
    MBarrier pooled;
  };

  static __device__ __forceinline__ void produce(const BackwardRun& run, SharedStorage& shared, int warp) {
    const Tile tile(run, warp);
    auto walk = tile.walk();
#pragma unroll 1
    for (PipelineState<kStages> at;; at.advance()) {
      const TreeStep step = walk.next();
      const int32_t row = tile.streamed_row(step);
      shared.pipeline.wait_until_empty(at);
      if (threadIdx.x == 0) {
        shared.steps[at.stage] = step;
        shared.pipeline.full[at.stage].arrive();
      }
      if (step.count > 0) tile.fetch(shared.streamed[at.stage], shared.records[at.stage], step, row);
      shared.pipeline.full[at.stage].arrive_after_copies();
      if (step.count == 0) break;
    }
    wait_for_copies();
  }

  static __device__ __forceinline__ void consume(const BackwardRun& run, SharedStorage& shared, int warp) {
    const int consumer = warp / kWarpgroupWarps;
    Tile tile(run, warp);
    tile.keep(shared.kept[consumer]);
    wait_for_copies();
    fence_async_proxy();
    sync_consumers();

    Adder adder(run, shared.grad_q.data(), shared.pooled, warp);
    PipelineState<kStages> at;
    const auto has_step = [&] {
      shared.pipeline.wait_until_full(at);
      fence_async_proxy();
      return warp_uniform(shared.steps[at.stage].count) > 0;
    };
    bool has_more = has_step();
    for (bool is_first_span = true; is_first_span || has_more; is_first_span = false) {
      typename Tile::Sums grad_qk{};
      typename Tile::Sums grad_v{};
#pragma unroll 1
      for (int done = 0; done < Tile::kSpanSteps && has_more; ++done) {
        const auto& streamed = shared.streamed[at.stage];
        const TreeStep& step = shared.steps[at.stage];
        typename Tile::Scores s;
        typename Tile::Scores grad_p;
        // A load from shared memory would wait long behind the products.
        const typename Tile::Offsets offsets = tile.offsets_of(shared.records[at.stage]);
        issue_qk<kDType>(s, shared.kept[consumer][0], streamed[0]);
        issue_qk<kDType>(grad_p, shared.kept[consumer][1], streamed[1]);
        wgmma_wait<1>(s);
        tile.differentiate(s, grad_p, step, offsets, shared.records[at.stage],
                           [&] { wgmma_wait<0>(grad_p); });
        Operand p = Operand::template of<kDType>(s);
        Operand grad_s = Operand::template of<kDType>(grad_p);
        const auto issue_sums = [&] {
          if constexpr (kOwnsKeys) issue_pv<kDType>(grad_v, p, Tile::slice_of(streamed[1]), Tile::kColumns);
          issue_pv<kDType>(grad_qk, grad_s, Tile::slice_of(streamed[0]), Tile::kColumns);
        };
        if constexpr (kAddsGradQ) {
          const int32_t block = adder.block_of(step);
          adder.wait_until_pooled();
          if (adder.is_own_turn()) {
            typename Adder::Sums grad_q;
            adder.issue(grad_q, shared.kept);
            adder.pool(grad_s);
            issue_sums();
            wgmma_wait<2>(grad_q);
            adder.stage(grad_q);
          } else {
            adder.pool(grad_s);
            issue_sums();
          }
          adder.end_step(block);
        } else {
          issue_sums();
        }
        auto read = at;
        at.advance();
        has_more = has_step();
        wgmma_wait<0>(grad_qk);
        if constexpr (kOwnsKeys) fence_registers(grad_v);
        shared.pipeline.release_after_loads(read);
      }
      tile.store(grad_qk, grad_v, is_first_span);
    }
    if constexpr (kAddsGradQ) adder.finish(shared.kept);
  }
};

template <typename Traits, Sums kSums>
__global__ __launch_bounds__(kThreads, 1) void gradient_kernel(const __grid_constant__ BackwardRun run) {
  using Block = GradientBlock<Traits, kSums>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Block::SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    // The first producer thread arrives twice: for the step that it writes, and for its copies.
    shared.pipeline.init(kWarpgroupThreads + 1, kConsumers * kWarpgroupThreads);
    shared.pooled.init(kConsumers * kWarpgroupThreads);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps) {
    shrink_registers_to<kProducerRegisters>();
    Block::produce(run, shared, warp);
  } else {
    grow_registers_to<kConsumerRegisters>();
    Block::consume(run, shared, warp - kWarpgroupWarps);
  }
}

template <typename Traits, Sums kSums>
void launch_gradients(const BackwardRun& run, const Queue& queue) {
  using Block = GradientBlock<Traits, kSums>;
  constexpr int kShared = sizeof(typename Block::SharedStorage);
  static_assert(Block::kStages >= 2 && kShared <= kMaxSharedBytes);
  launch<gradient_kernel<Traits, kSums>, kShared>(queue, {Block::Tile::grid(run), kThreads, kShared}, run);
}

}  // namespace

void backward(const BackwardRun& run, size_t shape, const Queue& queue) {
  with_backward_traits<kBackwardShapes>(run.arguments, shape, [&]<typename Traits>(Traits) {
    if constexpr (can_add_grad_q(Traits::kShape)) {
      if (run.grad_q_sums != nullptr) return launch_gradients<Traits, Sums::all>(run, queue);
    }
    launch_gradients<Traits, Sums::grad_kv>(run, queue);
    launch_gradients<Traits, Sums::grad_q>(run, queue);
  });
}

}  // namespace cascadekv::cuda::hopper
