// The host entry points of the kernels. Each `attend` returns the name of the variant that it launched.
#pragma once

#include <algorithm>
#include <bit>
#include <string_view>

#include "backends/cuda/runtime.h"
#include "contract/arguments.h"
#include "contract/partials.h"

namespace cascadekv::cuda {

/// The start of a plan's memory.
struct PlanHeader {
  int32_t tasks = 0;
  int32_t merges = 0;
};

/// The persistent kernel hands out tasks with these. They are 0 between launches, and launches that may
/// overlap need their own.
struct TaskCounters {
  unsigned tasks_drawn = 0;
  unsigned blocks_done = 0;
};

/// What every attention kernel takes.
struct Run {
  AttendArguments arguments;
  ScheduleView schedule;
  Partials partials;
  const PlanHeader* header;
  TaskCounters* counters;
  /// A graph may replay the launch on a later schedule. `schedule.tasks` is then only an upper bound.
  bool follows_updates;
  bool has_one_page_items;  ///< No item goes past its first page, as in a dense cache.

  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t tasks() const {
    return follows_updates ? header->tasks : schedule.tasks;
  }
  /// For a kernel with a block for each task, where blocks loop if there are more.
  [[nodiscard]] int32_t blocks(const Card& card) const {
    return follows_updates ? std::min(schedule.tasks, 16 * card.multiprocessors) : schedule.tasks;
  }
};

/// The tensor-core kernels pad the head dim to 64, 128 or 256.
constexpr int padded_dim(int dim) { return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(dim))); }
constexpr int least_dim(int padded) { return padded == 64 ? 1 : padded / 2 + 1; }
inline constexpr int kMaxTensorCoreDim = 256;

namespace hopper {
inline constexpr int kGroupRows = 64;             ///< Of one warpgroup.
inline constexpr int kThinRows = kGroupRows / 2;  ///< So few rows need only half of each thread's softmax.
inline constexpr int kTileRows = 2 * kGroupRows;
inline constexpr int kKeyAlignment = 16;
constexpr int keys_per_step(int padded) { return padded == 256 ? 64 : 128; }

template <DType kDType, int kDim>
std::string_view attend(const Run& run, const Queue& queue);
}  // namespace hopper

namespace ampere {
inline constexpr int kTileRows = 64;
constexpr int keys_per_step(int padded) { return padded == 256 ? 32 : 64; }
constexpr int shared_bytes(int padded) { return (kTileRows + 4 * keys_per_step(padded)) * padded * 2; }

template <DType kDType, int kDim>
std::string_view attend(const Run& run, const Queue& queue);
}  // namespace ampere

namespace general {
inline constexpr int kTileRows = 16;
inline constexpr int kKeysPerStep = 32;

/// Takes the schedule of any family, whose tiles have up to `tile_rows` rows.
std::string_view attend(const Run& run, int tile_rows, const Queue& queue);
}  // namespace general

void merge(const MergeArguments& arguments, const Queue& queue);
/// Up to this many results, a merge runs in one block on each multiprocessor, beside the attention block.
inline int64_t floats_in_small_merge(const Card& card) { return int64_t{1024} * card.multiprocessors; }
/// The merge of a plan's partial states.
void merge_partials(const MergeArguments& arguments, const Queue& queue);
void merge_pair(const MergePairArguments& arguments, const Queue& queue);
void append(const AppendArguments& arguments, const Queue& queue);

}  // namespace cascadekv::cuda
