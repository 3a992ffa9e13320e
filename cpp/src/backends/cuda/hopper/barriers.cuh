// Barriers in shared memory, and the rings of buffers that they guard.
#pragma once

#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda::hopper {

/// A phase ends when the set number of arrivals, and all expected bytes, have come.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// One arrival for the whole warp, which must be done with what the barrier guards.
  __device__ void arrive_as_warp() {
    if (threadIdx.x % kWarpSize == 0) arrive();
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Arrives once this thread's gathers have landed.
  __device__ void arrive_after_gathers() {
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

/// A position in a ring, and the parity of its lap.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++slot == kSlots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

/// The barriers of a ring that one warp fills and others read. Every reader must visit every slot in turn.
template <int kSlots>
struct RingBarriers {
  Barrier filled[kSlots];
  Barrier freed[kSlots];

  __device__ void init(int filling_threads, int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(filling_threads);
      freed[slot].init(reading_warps);
    }
  }

  __device__ void wait_until_free(Cursor<kSlots> at) const { freed[at.slot].wait(at.lap ^ 1); }
  __device__ void wait_until_filled(Cursor<kSlots> at) const { filled[at.slot].wait(at.lap); }

  __device__ void release(Cursor<kSlots>& at) {
    freed[at.slot].arrive_as_warp();
    at.advance();
  }
};

}  // namespace cascadekv::cuda::hopper
