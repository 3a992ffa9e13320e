// The host entry points of the kernels. Each `attend` returns the name of the variant that it launched.
#pragma once

#include <algorithm>
#include <string_view>

#include "backends/cuda/backward_tasks.h"
#include "backends/cuda/divisor.h"
#include "backends/cuda/runtime.h"
#include "contract/partials.h"

namespace cascadekv::cuda {

/// The start of a plan's memory.
struct PlanHeader {
  int32_t tasks = 0;
  int32_t merges = 0;
  ShortItems short_items{};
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
  Divisor by_page_size;
  Partials partials;
  const PlanHeader* header;
  TaskCounters* counters;
  /// A graph may replay the launch on a later schedule. `schedule.tasks` is then only an upper bound.
  bool follows_updates;
  bool has_one_page_items;            ///< No item goes past its first page, as in a dense cache.
  int32_t max_item_keys = kMaxCount;  ///< No item has more keys.
  ShortItems planned_short_items{};

  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t tasks() const {
    return follows_updates ? header->tasks : schedule.tasks;
  }
  [[nodiscard]] CASCADEKV_HOST_DEVICE ShortItems short_items() const {
    return follows_updates ? header->short_items : planned_short_items;
  }
  /// For a kernel with a block for each task, where blocks loop if there are more.
  [[nodiscard]] int32_t blocks(const Card& card) const {
    return follows_updates ? std::min(schedule.tasks, 16 * card.multiprocessors) : schedule.tasks;
  }
};

/// Such as "float16/128x128/tma+softcap": the dtype that the kernel is compiled for, its widest qk_dim
/// and v_dim, and its form. The string is never freed, so each kernel asks once.
std::string_view variant_name(DType dtype, int qk_dim, int v_dim, std::string_view form);

/// Of one query for one head.
struct alignas(8) QueryRecord {
  float lse;
  float delta;
};

/// The largest of each over a whole call, which bound dP - delta. They start as zeros.
struct alignas(16) GradientBounds {
  float grad_out_norm;
  float v_norm;
  float delta;

  [[nodiscard]] CASCADEKV_HOST_DEVICE float of_difference() const {
    const float bound = grad_out_norm * v_norm + delta;
    return bound < kInfinity ? std::max(bound, 0x1p-100F) : 1;
  }
};

/// What the kernels of a backward pass take.
struct BackwardRun {
  BackwardArguments arguments;
  const TreeToken* tokens;
  int32_t token_count;
  QueryRecord* records;  ///< [q_heads, tokens], depth first: a workspace.

  // The rest is for the tensor-core kernels.
  const int32_t* chain_begins = nullptr;
  const KeyTask* key_tasks = nullptr;
  const KeySum* key_sums = nullptr;
  int32_t key_task_count = 0;
  int32_t key_sum_count = 0;
  GradientBounds* bounds = nullptr;  ///< Only for float16, whose dS is scaled into its range.
  float* slots = nullptr;            ///< [slots, kv_heads, dK and dV, rows, dim], as the shape pads them.
  /// If it is set, the tasks of keys add their part of dQ to these zeros, which saves computing S and dP
  /// twice. [q_heads, tokens / 64, dim / 64] blocks, each of [4 warps, 8 octets of channels, 32 lanes, 4]
  /// accumulators.
  float* grad_q_sums = nullptr;

  /// In float16, P and dS are scaled up to 2^kLog2Top at most, so that the small ones keep their bits.
  static constexpr int kLog2Top = 15;
  /// Turns a sum of dS times Q or K into a gradient.
  [[nodiscard]] CASCADEKV_HOST_DEVICE float grad_qk_factor() const {
    return arguments.scale * (bounds == nullptr ? 1 : bounds->of_difference() / (1 << kLog2Top));
  }
};

/// Comes first in every family. It fills the records and the bounds, and writes the sinks' gradients.
void prepare_backward(const BackwardRun& run, const Queue& queue);
/// Comes last. It adds the slots of each KeySum, and turns grad_q_sums into dQ.
void finish_backward(const BackwardRun& run, const BackwardShape& shape, const Queue& queue);

// The dims of the tensor-core kernels are those of a tile shape in the family's traits.h, and `shape` is an
// index into its kBackwardShapes.
namespace hopper {
template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue);
void backward(const BackwardRun& run, size_t shape, const Queue& queue);
}  // namespace hopper

namespace ampere {
template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue);
std::string_view attend_wide(const Run& run, const Queue& queue);
void backward(const BackwardRun& run, size_t shape, const Queue& queue);
}  // namespace ampere

namespace general {
void backward(const BackwardRun& run, const Queue& queue);
/// Takes the schedule of any family, whose tiles have up to `tile_rows` rows.
std::string_view attend(const Run& run, int tile_rows, const Queue& queue);
}  // namespace general

void merge(const MergeArguments& arguments, const Queue& queue);
/// Up to this many output elements, merge_partials runs one block on each SM, beside the attention block.
inline int64_t floats_in_small_merge(const Card& card) { return int64_t{1024} * card.multiprocessors; }
/// The merge of a plan's partial states.
void merge_partials(const MergeArguments& arguments, const Queue& queue);
void merge_pair(const MergePairArguments& arguments, const Queue& queue);

}  // namespace cascadekv::cuda
