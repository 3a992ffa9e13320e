#include "backends/cpu/merge.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "backends/cpu/elements.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/thread_pool.h"
#include "contract/softmax.h"

namespace cascadekv::cpu {
namespace {

/// Fewer elements than this are not worth waking another thread.
constexpr int64_t kMinParallelElements = 1 << 16;
constexpr int64_t kElementsPerTask = 1 << 12;
/// This many states are added in float32, and those sums in float64, which bounds the rounding error.
constexpr int64_t kStatesPerPass = 256;

struct StoredState {
  const void* out;
  DType dtype;
  float lse;  // A natural logarithm.
};

/// Merges state_at(0) to state_at(count - 1) into one (row, head) of the result, which may be one of them.
template <typename StateAt>
void merge_one(const Kernels& kernels, const Destination& result, int32_t row, int32_t head, int32_t dim,
               int64_t count, StateAt state_at) {
  float maximum = -kInfinity;
  for (int64_t index = 0; index < count; ++index) maximum = std::max(maximum, state_at(index).lse);
  const float shift = shift_for(maximum);
  std::array<float, kMaxVDim> values;
  std::fill_n(values.begin(), dim, 0.0F);
  std::vector<double> earlier_passes;
  double total = 0;
  for (int64_t index = 0; index < count; ++index) {
    if (index > 0 && index % kStatesPerPass == 0) {
      earlier_passes.resize(dim);
      for (int32_t channel = 0; channel < dim; ++channel)
        earlier_passes[channel] += std::exchange(values[channel], 0);
    }
    const StoredState state = state_at(index);
    if (state.lse == -kInfinity) continue;
    const float weight = std::exp(state.lse - shift);
    kernels.accumulate(values.data(), state.out, state.dtype, weight, dim);
    total += weight;
  }
  for (size_t channel = 0; channel < earlier_passes.size(); ++channel)
    values[channel] += earlier_passes[channel];
  write_result(kernels, result, row, head, dim, {values.data(), shift, static_cast<float>(total)});
}

template <typename Body>
void for_each_head(int32_t rows, int32_t heads, int64_t elements_per_head, Threads threads, Body body) {
  const int64_t count = int64_t{rows} * heads;
  const int64_t elements = std::max<int64_t>(1, elements_per_head);
  const bool is_serial = threads == Threads::asleep && count <= kMinParallelElements / elements;
  const int64_t per_task = ceil_div(is_serial ? kMinParallelElements : kElementsPerTask, elements);
  parallel_for(ceil_div(count, per_task), [&](int64_t task) {
    for (int64_t index = task * per_task; index < std::min(count, (task + 1) * per_task); ++index) {
      body(static_cast<int32_t>(index / heads), static_cast<int32_t>(index % heads));
    }
  });
}

}  // namespace

void merge(const Kernels& kernels, const MergeArguments& arguments, Threads threads) {
  const float to_natural = arguments.lse_to_log2 * kLn2;
  const int64_t elements = arguments.typical_sets() * arguments.dim;
  for_each_head(arguments.rows, arguments.heads, elements, threads, [&](int32_t index, int32_t head) {
    if (!arguments.is_live(index)) return;
    const SetRange range = arguments.range(index);
    if (!range.is_valid) {
      const std::array<float, kMaxVDim> zeros{};
      write_result(kernels, arguments.result, range.row, head, arguments.dim, {zeros.data(), 0, kNaN});
      return;
    }
    merge_one(kernels, arguments.result, range.row, head, arguments.dim, range.end - range.begin,
              [&](int64_t set) {
                const SetsView& values = arguments.values;
                const float lse = static_cast<const float*>(
                    arguments.lse.data)[arguments.lse.offset(index, range.begin + set, head)];
                return StoredState{
                    address(values.data, values.dtype, values.offset(index, range.begin + set, head)),
                    values.dtype, incoming_lse(lse, to_natural)};
              });
  });
}

void merge_pair(const Kernels& kernels, const MergePairArguments& arguments) {
  const float to_natural = arguments.lse_to_log2 * kLn2;
  for_each_head(arguments.rows, arguments.heads, int64_t{2} * arguments.dim, Threads::asleep,
                [&](int32_t row, int32_t head) {
                  if (arguments.row_mask != nullptr && arguments.row_mask[row] == 0) return;
                  merge_one(kernels, arguments.result, row, head, arguments.dim, 2, [&](int64_t which) {
                    const StateView& state = which == 0 ? arguments.a : arguments.b;
                    return StoredState{row_address(state.out, row, head), state.out.dtype,
                                       incoming_lse(lse_at(state.lse, row, head), to_natural)};
                  });
                });
}

}  // namespace cascadekv::cpu
