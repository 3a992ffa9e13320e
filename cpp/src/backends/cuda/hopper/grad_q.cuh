// dQ = dS K, in a block of the backward pass that owns 128 keys. The consumers pool dS' in shared memory. One
// step later, so that neither waits for the other, each computes 64 channels of dQ, or at dim 64 they take
// turns. TMA adds those to BackwardRun::grad_q_sums.
#pragma once

#include "backends/cuda/device/tree_walks.cuh"
#include "backends/cuda/hopper/barriers.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

/// One warp's part. `Tile` is a GradientTile.
template <DType kDType, typename Tile>
class GradQ {
 public:
  using Sums = Fragment<kGradQBlock>;

  struct Storage {
    SharedTile<Tile::kRows, Tile::kColumns> grad_s[2];  ///< Of even and odd steps.
    Vector<float, 4> staged[kConsumers * kWarpgroupWarps][8][kWarpSize];
  };

  __device__ GradQ(const BackwardRun& run, Storage* storage, MBarrier& pooled, int warp)
      : run_(run), storage_(storage), pooled_(pooled), warp_(warp) {}

  [[nodiscard]] __device__ bool is_own_turn() const {
    return blocks() == kConsumers || consumer() == parity_;
  }

  /// Once it returns, the other consumer has also finished with the tile that `pool` will write.
  __device__ void wait_until_pooled() const { pooled_.wait(parity_ ^ 1); }

  /// Starts the product of the step before. In the first step, that is never added.
  __device__ __forceinline__ void issue(Sums& sums, const typename Tile::Kept* kept) const {
    const Descriptor left(storage_->grad_s[parity_ ^ 1]);
    const Descriptor right(kept[0][0].template slice<kGradQBlock>(consumer() % blocks()));
    wgmma_fence();
    multiply_transposed<kDType, false>(sums.values, left.at(0), right.at(0));
#pragma unroll
    for (int key = kSubtileKeys; key < Tile::kRows; key += kSubtileKeys) {
      constexpr int kRowBytes = SharedTile<64, 64>::kRowBytes;
      multiply_transposed<kDType, true>(sums.values, left.at(key * kRowBytes),
                                        right.at(key / 64 * sizeof(kept[0]) + key % 64 * kRowBytes));
    }
    wgmma_commit();
  }

  /// A warp stores its 16 rows of dS'.
  __device__ __forceinline__ void pool(const PackedFragment<Tile::kColumns>& grad_s) const {
    const auto& rows = storage_->grad_s[parity_].from_row(warp_ * kMmaRows);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kColumns / 8; chunk += 2) {
      const uint32_t* pairs = grad_s.pairs + 2 * chunk;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       rows.address(lane() % 16, chunk + lane() / 16)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }

  __device__ __forceinline__ void stage(const Sums& sums) const {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int octet = 0; octet < 8; ++octet) {
      const float* values = sums.values + 4 * octet;
      storage_->staged[warp_][octet][lane()] = {values[0], values[1], values[2], values[3]};
    }
  }

  /// Publishes what was pooled, and adds what was staged. `block` is that of the pooled step.
  __device__ __forceinline__ void end_step(int32_t block) {
    fence_async_proxy();
    __syncwarp();
    pooled_.arrive_as_warp();
    if (lane() == 0 && block_ != kNoBlock && is_own_turn()) {
      const float* target = run_.grad_q_sums + int64_t{block_} * kGradQBlock * Tile::kDim +
                            warp_ % (blocks() * kWarpgroupWarps) * kMmaRows * kGradQBlock;
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
          "cp.async.bulk.commit_group;" ::"l"(target),
          "r"(shared_address(storage_->staged[warp_])), "n"(sizeof(storage_->staged[0]))
          : "memory");
    }
    block_ = block;
    parity_ ^= 1;
  }

  /// Numbers a step among those of all heads.
  [[nodiscard]] __device__ int32_t block_of(const TreeStep& step) const {
    return warp_uniform(step.head * ceil_div(run_.token_count, kGradQBlock) + step.first / kGradQBlock);
  }

  /// Adds the last step's part.
  __device__ __forceinline__ void finish(const typename Tile::Kept* kept) {
    wait_until_pooled();
    if (is_own_turn()) {
      Sums sums;
      issue(sums, kept);
      wgmma_wait<0>(sums);
      stage(sums);
    }
    end_step(kNoBlock);
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  static constexpr int32_t kNoBlock = -1;

  static constexpr int blocks() { return Tile::kDim / kGradQBlock; }
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  [[nodiscard]] __device__ int consumer() const { return warp_ / kWarpgroupWarps; }

  const BackwardRun& run_;
  Storage* storage_;
  MBarrier& pooled_;
  int warp_;
  int parity_ = 0;            // Of the current step.
  int32_t block_ = kNoBlock;  // Of the step before.
};

}  // namespace cascadekv::cuda::hopper
