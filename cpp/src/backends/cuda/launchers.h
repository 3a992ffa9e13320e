// The host entry points of the kernels.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/runtime.h"
#include "contract/arguments.h"
#include "contract/partials.h"

namespace cascadekv::cuda {

/// What every attention kernel takes.
struct Run {
  AttendArguments arguments;
  ScheduleView schedule;
  Partials partials;
  unsigned* tickets;  ///< Hands out tasks to a persistent kernel. It is 0 between launches.
};

/// The tensor-core kernels pad the head dim to 64, 128 or 256.
constexpr int padded_dim(int dim) { return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(dim))); }
inline constexpr int kMaxTensorCoreDim = 256;

namespace hopper {
inline constexpr int kGroupRows = 64;  ///< Of one warpgroup.
inline constexpr int kTileRows = 2 * kGroupRows;
inline constexpr int kKeyAlignment = 16;
constexpr int keys_per_step(int padded) { return padded == 256 ? 64 : 128; }

template <DType kDType, int kDim>
void attend(const Run& run, const Queue& queue);
}  // namespace hopper

namespace ampere {
inline constexpr int kTileRows = 64;
constexpr int keys_per_step(int padded) { return padded == 256 ? 32 : 64; }
constexpr int shared_bytes(int padded) { return (kTileRows + 4 * keys_per_step(padded)) * padded * 2; }

template <DType kDType, int kDim>
void attend(const Run& run, const Queue& queue);
}  // namespace ampere

namespace general {
inline constexpr int kTileRows = 16;
inline constexpr int kKeysPerStep = 32;

/// Takes the schedule of any family, whose tiles have up to `tile_rows` rows.
void attend(const Run& run, int tile_rows, const Queue& queue);
}  // namespace general

void merge(const MergeArguments& arguments, const Queue& queue);
void merge_pair(const MergePairArguments& arguments, const Queue& queue);
void append(const AppendArguments& arguments, const Queue& queue);

}  // namespace cascadekv::cuda
