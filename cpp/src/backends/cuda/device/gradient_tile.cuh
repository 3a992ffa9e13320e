// The backward pass of contract/backward.h on tensor cores: all but the products and the loop, which each
// family has of its own. A block keeps the two arrays of its own rows in shared memory, and streams those of
// the other side past them:
//
//   owns       kept       streamed    products in a step
//   keys       K, V       Q, dO       S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q
//   queries    Q, dO      K, V        S  = Q K'    dP  = dO V'                   dQ += dS K
//
// A prime marks a transpose. Each product has the form of one of the forward pass.
#pragma once

#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/logits.cuh"
#include "backends/cuda/device/shared_tile.cuh"
#include "backends/cuda/device/tree_walks.cuh"

namespace cascadekv::cuda {

/// One warp's view of its block's task. It has 16 of the rows.
template <typename Traits, bool kOwnsKeys>
class GradientTile {
 public:
  static constexpr DType kDType = Traits::kDType;
  static constexpr BackwardShape kShape = Traits::kShape;
  static constexpr int kDim = kShape.dim;
  static constexpr int kRows = kShape.rows;
  static constexpr int kColumns = kOwnsKeys ? kShape.query_step : kShape.key_step;
  /// The channels of each gradient that this block sums. blockIdx.y says which.
  static constexpr int kWidth = kOwnsKeys ? kDim / kShape.key_slices() : kDim;
  /// Only a task with a slot has more than one span.
  static constexpr int kSpanSteps = kOwnsKeys ? kBackwardSpanRows / kColumns : INT32_MAX;
  static constexpr int kFetchingWarps = 4;

  using Scores = Fragment<kColumns>;
  using Sums = Fragment<kWidth>;
  /// In each pair, the first array is K or Q, and the second V or dO.
  using Kept = SharedTile<64, kDim>[2];
  using Streamed = SharedTile<kColumns, kDim>[2];

  /// Those of a step's columns, if they are queries.
  struct alignas(8) Records {
    float lse[kOwnsKeys ? kColumns : 1];
    float delta[kOwnsKeys ? kColumns : 1];
  };

  static dim3 grid(const BackwardRun& run) {
    if (kOwnsKeys) return {static_cast<unsigned>(run.key_task_count), kDim / kWidth};
    const Heads& heads = run.arguments.heads;
    return grid_of(ceil_div<int64_t>(int64_t{run.token_count} * heads.group(), kRows) * heads.kv_heads);
  }

  __device__ GradientTile(const BackwardRun& run, int warp) : run_(run), warp_(warp) {
    if constexpr (kIsScaled) inverse_bound_ = 1 / run.bounds->of_difference();
  }

  __device__ __forceinline__ auto walk() const {
    const TreeTile own =
        tile_by_warp(run_.tokens, entry_of(0).index, entry_of(kRows - 1).index + 1, run_.arguments.window);
    if constexpr (kOwnsKeys) {
      return QueryWalk<kColumns>(own, run_.chain_begins, key_task(), run_.arguments.heads.group());
    } else {
      return KeyWalk<kColumns>(own, run_.chain_begins, entry_of(0).kv_head);
    }
  }

  /// Starts copying this warp's rows.
  __device__ __forceinline__ void keep(Kept& kept) {
    const Entry own = entry_of(warp_ * kMmaRows + lane() % kMmaRows);
    gather<kOwnsKeys, kMmaRows>(kept, warp_ * kMmaRows % 64, own.exists ? run_.tokens[own.index].row : -1,
                                own.head);
    if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Entry query = entry_of(block_row(row));
        own_records_[row] = run_.records[int64_t{query.head} * run_.token_count + query.index];
      }
    }
  }

  /// For one of the kFetchingWarps: the row of the arrays that this lane names in a step, or -1.
  [[nodiscard]] __device__ int32_t streamed_row(const TreeStep& step) const {
    const int column = warp_ * kWarpColumns + lane() % kWarpColumns;
    return column < step.count ? run_.tokens[step.first + column].row : -1;
  }

  /// Starts copying that warp's part of a step.
  __device__ __forceinline__ void fetch(Streamed& streamed, Records& records, const TreeStep& step,
                                        int32_t row) const {
    gather<!kOwnsKeys, kWarpColumns>(streamed, warp_ * kWarpColumns, row, step.head);
    const int column = warp_ * kWarpSize + lane();
    if (!kOwnsKeys || column >= kColumns) return;
    const QueryRecord& record =
        run_.records[int64_t{step.head} * run_.token_count + step.first + min(column, step.count - 1)];
    copy_async(records.lse[column], record.lse);
    copy_async(records.delta[column], record.delta);
  }

  /// This block's channels of a streamed tile.
  static __device__ const SharedTile<kColumns, kWidth>& slice_of(const SharedTile<kColumns, kDim>& tile) {
    return tile.template slice<kWidth>(kWidth < kDim ? blockIdx.y : 0);
  }

  /// P = 2^(base-2 logit + offset), with an offset for each query of this thread.
  using Offsets = Vector<float, kOwnsKeys ? Scores::kPerRow : 2>;

  [[nodiscard]] __device__ __forceinline__ Offsets offsets_of(const Records& records) const {
    Offsets offsets;
#pragma unroll
    for (int index = 0; index < std::size(offsets.items); ++index) {
      offsets.items[index] =
          fmaf(field_of(index, records.lse, own_records_[index % 2].lse), -kLog2E, kLog2Top);
      asm volatile("" : "+f"(offsets.items[index]));  // Keeps the load here.
    }
    return offsets;
  }

  /// Turns q.k in `s` into P, and dP into dS. It calls `wait_for_grad_p` before it touches dP.
  template <typename Wait>
  __device__ __forceinline__ void differentiate(Scores& s, Scores& grad_p, const TreeStep& step,
                                                const Offsets& offsets, const Records& records,
                                                Wait wait_for_grad_p) const {
    const BackwardArguments& arguments = run_.arguments;
    const auto weight = [&](float logit, float to_log2, int row, int index) {
      const float offset = offsets.items[kOwnsKeys ? index : row];
      // Rounding can put a huge logit above its row's LSE.
      return fast_exp2(min_or_nan(fmaf(logit, to_log2, offset), kLog2Top));
    };
    const auto difference = [&](int row, int index) {
      const float delta = field_of(index, records.delta, own_records_[row].delta);
      return (grad_p.at(row, index) - delta) * (kIsScaled ? inverse_bound_ : 1);
    };
    if constexpr (kIsCapped) {
      wait_for_grad_p();
      const SoftCap softcap(arguments.softcap);
      for_each([&](int row, int index) {
        const float logit = softcap.apply_quickly(s.at(row, index) * arguments.scale);
        s.at(row, index) = weight(logit, kLog2E, row, index);
        grad_p.at(row, index) = softcap.slope_at(logit) * difference(row, index);
      });
    } else {
      for_each([&](int row, int index) {
        s.at(row, index) = weight(s.at(row, index), arguments.scale * kLog2E, row, index);
      });
    }
    if (step.masking != Masking::none) {
      s.keep(0, visible_in(step, 0), 0);
      s.keep(1, visible_in(step, 1), 0);
    }
    if constexpr (!kIsCapped) wait_for_grad_p();
    for_each([&](int row, int index) {
      grad_p.at(row, index) = s.at(row, index) * (kIsCapped ? grad_p.at(row, index) : difference(row, index));
    });
  }

  /// A later span adds to the task's slot.
  __device__ __forceinline__ void store(Sums& grad_qk, Sums& grad_v, bool is_first_span) const {
    store(grad_qk, 0, run_.grad_qk_factor(), is_first_span);
    if constexpr (kOwnsKeys) store(grad_v, 1, exp2f(-kLog2Top), is_first_span);
  }

 private:
  static constexpr int kWarpColumns = kColumns / kFetchingWarps;
  static constexpr bool kIsCapped = Traits::kIsCapped;
  static constexpr bool kIsScaled = kDType == DType::float16;
  static constexpr float kLog2Top = kIsScaled ? BackwardRun::kLog2Top : 0;

  /// A key, or a query for one head.
  struct Entry {
    int32_t index;
    int32_t kv_head;
    int32_t head;
    bool exists;
  };

  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  /// Within the block, this thread's `row` of a fragment.
  [[nodiscard]] __device__ int block_row(int row) const { return warp_ * kMmaRows + lane() / 4 + 8 * row; }
  [[nodiscard]] __device__ const KeyTask& key_task() const { return run_.key_tasks[blockIdx.x]; }

  /// A row past the last stands for the last token.
  [[nodiscard]] __device__ Entry entry_of(int row) const {
    const Heads& heads = run_.arguments.heads;
    const int32_t last = run_.token_count - 1;
    if constexpr (kOwnsKeys) {
      const int32_t index = key_task().first_key + row;
      return {min(index, last), key_task().kv_head, key_task().kv_head, index <= last};
    } else {
      const auto [tile, kv_head] =
          divide(gridDim.x - 1 - blockIdx.x, heads.kv_heads);  // Late ones cost the most.
      // The rows count the heads of a group, token by token. This is (tile * kRows + row) / group, in 32
      // bits.
      const auto [whole, rest] = divide(tile, heads.group());
      const auto [token, head] = divide(rest * kRows + row, heads.group());
      const int32_t index = whole * kRows + token;
      return {min(index, last), kv_head, kv_head * heads.group() + head, index <= last};
    }
  }

  template <typename Action>
  static __device__ __forceinline__ void for_each(Action action) {
#pragma unroll
    for (int value = 0; value < 2 * Scores::kPerRow; ++value)
      action(value / 2 % 2, value / 4 * 2 + value % 2);
  }

  /// Of the record of one element's query.
  static __device__ __forceinline__ float field_of(int index, const float* columns, float own) {
    if constexpr (!kOwnsKeys) return own;
    const float* pair = columns + Scores::first_column() + Scores::column(index & -2);
    return reinterpret_cast<const Vector<float, 2>*>(pair)->items[index % 2];
  }

  /// A warp starts copying kCount rows of both arrays of a side. Lane i names the i-th, or -1 for zeros.
  template <bool kIsKeys, int kCount, typename Tile>
  __device__ __forceinline__ void gather(Tile (&tiles)[2], int first_row, int32_t row, int32_t head) const {
    const auto source = [&](const RowsView& rows) -> const void* {
      return row < 0 ? nullptr : static_cast<const std::uint16_t*>(rows.data) + rows.offset(row, head);
    };
    const BackwardArguments& arguments = run_.arguments;
    tiles[0].template gather<kCount>(first_row, source(kIsKeys ? arguments.k : arguments.q),
                                     arguments.heads.qk_dim);
    tiles[1].template gather<kCount>(first_row, source(kIsKeys ? arguments.v : arguments.grad_state.out),
                                     arguments.heads.v_dim);
  }

  /// A bit for each index of a row, which says whether that element's query sees its key.
  [[nodiscard]] __device__ __forceinline__ uint32_t visible_in(const TreeStep& step, int row) const {
    const int32_t own = entry_of(block_row(row)).index;
    const TreeToken token = run_.tokens[own];
    const int begin = kOwnsKeys ? own - step.first : 0;
    const int end = min(step.count, (kOwnsKeys ? token.subtree_end : own + 1) - step.first);
    uint32_t visible = Scores::indices_before(end) & ~Scores::indices_before(begin);
    if (step.masking == Masking::intervals) return visible;
#pragma unroll 2
    for (int index = 0; index < Scores::kPerRow; ++index) {
      const int column = min(Scores::first_column() + Scores::column(index), step.count - 1);
      const TreeToken other = run_.tokens[step.first + column];
      const int32_t distance = kOwnsKeys ? other.position - token.position : token.position - other.position;
      const bool is_hidden = distance >= run_.arguments.window || (!kOwnsKeys && own >= other.subtree_end);
      visible &= ~(uint32_t{is_hidden} << index);
    }
    return visible;
  }

  /// Writes factor * sums, of dK or dQ if `which` is 0 and else of dV.
  __device__ __forceinline__ void store(Sums& sums, int which, float factor, bool is_first_span) const {
    const BackwardArguments& arguments = run_.arguments;
    const Heads& heads = arguments.heads;
    const RowsView& target = which == 1 ? arguments.grad_v : kOwnsKeys ? arguments.grad_k : arguments.grad_q;
    const int32_t slot = kOwnsKeys ? key_task().slot : KeyTask::kNoSlot;
    const int first_channel = blockIdx.y * kWidth + sums.first_column();
    const int channels = (which == 1 ? heads.v_dim : heads.qk_dim) - first_channel;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Entry entry = entry_of(block_row(row));
      if (!entry.exists) continue;
      void* data = target.data;
      int64_t offset = target.offset(run_.tokens[entry.index].row, entry.head);
      if (slot != KeyTask::kNoSlot) {
        data = run_.slots;
        offset =
            (((int64_t{slot} * heads.kv_heads + entry.head) * 2 + which) * kRows + block_row(row)) * kDim;
      }
      const auto store_as = [&](auto dtype) {
        using Pair = Stored<dtype(), 2>;
        Pair* pairs = &Pair::at(data, offset + first_channel);
#pragma unroll
        for (int index = 0; index < sums.kPerRow; index += 2) {
          const int column = sums.column(index);
          const bool adds = dtype() == DType::float32 && !is_first_span && column < channels;
          const Pair earlier = adds ? pairs[column / 2] : Pair{};
          const float values[2] = {fmaf(sums.at(row, index), factor, earlier[0]),
                                   fmaf(sums.at(row, index + 1), factor, earlier[1])};
          const Pair rounded = Pair::rounded(values, 1);
          if (column < channels) pairs[column / 2] = rounded;
        }
      };
      if (slot != KeyTask::kNoSlot || target.dtype == DType::float32) {
        store_as(std::integral_constant<DType, DType::float32>{});
      } else {
        store_as(std::integral_constant<DType, kDType>{});
      }
    }
  }

  const BackwardRun& run_;
  int warp_;
  float inverse_bound_ = 1;       // No |dP - delta| is larger than the bound.
  QueryRecord own_records_[2]{};  // Of this thread's rows, if they are queries.
};

/// What both kernels of a backward pass know at compile time.
template <DType kItsDType, int kDim, int kRows, int kQueryStep, int kKeyStep, bool kHasSoftcap>
struct BackwardTraits {
  static constexpr DType kDType = kItsDType;
  static constexpr BackwardShape kShape{kDim, kRows, kQueryStep, kKeyStep};
  static constexpr bool kIsCapped = kHasSoftcap;
};

/// Calls action(traits), with the BackwardTraits of the run.
template <const auto& kShapes, size_t kShapeIndex = 0, typename Action>
void with_backward_traits(const BackwardArguments& arguments, size_t shape_index, Action action) {
  if constexpr (kShapeIndex < kShapes.size()) {
    if (shape_index != kShapeIndex) {
      return with_backward_traits<kShapes, kShapeIndex + 1>(arguments, shape_index, action);
    }
    const auto as = [&]<DType kDType>(std::integral_constant<DType, kDType>) {
      constexpr BackwardShape kShape = kShapes[kShapeIndex];
      if (arguments.softcap != 0) {
        action(BackwardTraits<kDType, kShape.dim, kShape.rows, kShape.query_step, kShape.key_step, true>{});
      } else {
        action(BackwardTraits<kDType, kShape.dim, kShape.rows, kShape.query_step, kShape.key_step, false>{});
      }
    };
    if (arguments.heads.dtype == DType::float16) return as(std::integral_constant<DType, DType::float16>{});
    as(std::integral_constant<DType, DType::bfloat16>{});
  }
}

}  // namespace cascadekv::cuda
