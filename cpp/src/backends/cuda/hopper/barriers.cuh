// How the warps of a block wait for each other: mbarriers, and pipelines of them.
#pragma once

#include "backends/cuda/device/shared_tile.cuh"
#include "backends/cuda/hopper/traits.h"

namespace cascadekv::cuda::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
inline constexpr int kMaxSharedBytes = 227 * 1024;

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Makes ordinary writes to shared memory visible to TMA and wgmma, which use the async proxy.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A phase ends when the set number of threads, and all expected bytes, have arrived.
class MBarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// One lane arrives for the whole warp, which must be done with what the barrier guards.
  __device__ void arrive_as_warp() {
    asm volatile(
        "{\n"
        ".reg .pred elected;\n"
        "elect.sync _|elected, 0xffffffff;\n"
        "@elected mbarrier.arrive.shared::cta.b64 _, [%0], %1;\n"
        "}" ::"r"(address()),
        "n"(kWarpSize)
        : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits for the end of the latest phase of that parity. On a new barrier, parity 1 has already ended.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// A position in a circular buffer. The phase flips each time it wraps round.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

/// The barriers of a circular buffer between a producer and its consumers. Each consumer must release every
/// stage, in order.
template <int kStages>
struct Pipeline {
  MBarrier full[kStages];
  MBarrier empty[kStages];

  __device__ void init(int producer_threads, int consumer_threads) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producer_threads);
      empty[stage].init(consumer_threads);
    }
  }

  __device__ void wait_until_empty(PipelineState<kStages> at) const { empty[at.stage].wait(at.phase ^ 1); }
  __device__ void wait_until_full(PipelineState<kStages> at) const { full[at.stage].wait(at.phase); }

  /// For a stage that only wgmma has read.
  __device__ void release(PipelineState<kStages>& at) {
    empty[at.stage].arrive_as_warp();
    at.advance();
  }

  /// For one that lanes have loaded from. Each arrives itself, since racecheck sees no order between lanes.
  __device__ void release_after_loads(PipelineState<kStages>& at) {
    empty[at.stage].arrive();
    at.advance();
  }
};

}  // namespace cascadekv::cuda::hopper
