// The host entry points of the kernels. Each `attend` returns the name of the variant that it launched.
#pragma once

#include <algorithm>
#include <string_view>

#include "backends/cuda/runtime.h"
#include "contract/backward.h"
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
  bool has_one_page_items;            ///< No item goes past its first page, as in a dense cache.
  int32_t max_item_keys = kMaxCount;  ///< No item has more keys.

  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t tasks() const {
    return follows_updates ? header->tasks : schedule.tasks;
  }
  /// For a kernel with a block for each task, where blocks loop if there are more.
  [[nodiscard]] int32_t blocks(const Card& card) const {
    return follows_updates ? std::min(schedule.tasks, 16 * card.multiprocessors) : schedule.tasks;
  }
};

/// Such as "float16/128x128/tma+softcap": the dtype that the kernel is compiled for, its widest qk_dim
/// and v_dim, and its form. The string is never freed, so each kernel asks once.
std::string_view variant_name(DType dtype, int qk_dim, int v_dim, std::string_view form);

// The dims of the tensor-core kernels are those of a tile shape in the family's traits.h.
namespace hopper {
template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue);
}  // namespace hopper

namespace ampere {
template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue);
}  // namespace ampere

/// What the kernels of a backward pass take.
struct BackwardRun {
  BackwardArguments arguments;
  const TreeToken* tokens;
  int32_t token_count;
  float* deltas;  ///< [rows, q_heads]: a workspace.
};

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
