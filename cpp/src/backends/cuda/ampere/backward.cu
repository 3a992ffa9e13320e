// The backward pass on mma.sync: one kernel for dK and dV, and one for dQ. Every warp both loads and
// computes.
#include <utility>

#include "backends/cuda/ampere/traits.h"
#include "backends/cuda/device/gradient_tile.cuh"
#include "backends/cuda/device/mma.cuh"

namespace cascadekv::cuda::ampere {
namespace {

template <typename Tile>
struct SharedStorage {
  typename Tile::Kept kept;
  typename Tile::Streamed streamed[2];
  typename Tile::Records records[2];
};

template <typename Traits, bool kOwnsKeys>
__global__ __launch_bounds__(kWarps* kWarpSize) void gradient_kernel(
    const __grid_constant__ BackwardRun run) {
  using Tile = GradientTile<Traits, kOwnsKeys>;
  using Operand = PackedFragment<Tile::kColumns>;
  constexpr DType kDType = Traits::kDType;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Tile>*>(memory);
  wait_for_earlier_kernels();
  const int warp = threadIdx.x / kWarpSize;
  Tile tile(run, warp);
  tile.keep(shared.kept);
  auto walk = tile.walk();
  TreeStep step = walk.next();
  if (step.count > 0) tile.fetch(shared.streamed[0], shared.records[0], step, tile.streamed_row(step));
  TreeStep next = walk.next();
  int32_t next_row = tile.streamed_row(next);

  for (bool is_first_span = true; is_first_span || step.count > 0; is_first_span = false) {
    typename Tile::Sums grad_qk[1]{};
    typename Tile::Sums grad_v[1]{};
#pragma unroll 1
    for (int done = 0; done < Tile::kSpanSteps && step.count > 0; ++done) {
      const int buffer = done % 2;
      wait_for_copies();
      __syncthreads();
      if (next.count > 0) tile.fetch(shared.streamed[buffer ^ 1], shared.records[buffer ^ 1], next, next_row);
      const TreeStep current = std::exchange(step, std::exchange(next, walk.next()));
      next_row = tile.streamed_row(next);

      const auto& streamed = shared.streamed[buffer];
      typename Tile::Scores s[1];
      typename Tile::Scores grad_p[1];
      multiply_qk<kDType>(s, shared.kept[0].from_row(warp * kMmaRows), streamed[0]);
      multiply_qk<kDType>(grad_p, shared.kept[1].from_row(warp * kMmaRows), streamed[1]);
      tile.differentiate(s[0], grad_p[0], current, tile.offsets_of(shared.records[buffer]),
                         shared.records[buffer], [] {});
      const Operand p[]{Operand::template of<kDType>(s[0])};
      const Operand grad_s[]{Operand::template of<kDType>(grad_p[0])};
      if constexpr (kOwnsKeys) add_pv<kDType>(grad_v, p, Tile::slice_of(streamed[1]));
      add_pv<kDType>(grad_qk, grad_s, Tile::slice_of(streamed[0]));
    }
    tile.store(grad_qk[0], grad_v[0], is_first_span);
  }
  wait_for_copies();
}

template <typename Traits, bool kOwnsKeys>
void launch_gradients(const BackwardRun& run, const Queue& queue) {
  using Tile = GradientTile<Traits, kOwnsKeys>;
  constexpr int kShared = sizeof(SharedStorage<Tile>);
  static_assert(kShared <= backward_shared_bytes(Tile::kShape));
  launch<gradient_kernel<Traits, kOwnsKeys>, kShared>(queue, {Tile::grid(run), kWarps * kWarpSize, kShared},
                                                      run);
}

}  // namespace

void backward(const BackwardRun& run, size_t shape, const Queue& queue) {
  with_backward_traits<kBackwardShapes>(run.arguments, shape, [&]<typename Traits>(Traits) {
    launch_gradients<Traits, true>(run, queue);
    launch_gradients<Traits, false>(run, queue);
  });
}

}  // namespace cascadekv::cuda::ampere
