// The backward pass of contract/backward.h on tensor cores, for both families. A block keeps the two arrays
// of its own rows in shared memory, and streams those of the other side through a double buffer:
//
//   owns       kept       streamed    products in a step
//   keys       K, V       Q, dO       S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q
//   queries    Q, dO      K, V        S  = Q K'    dP  = dO V'                   dQ += dS K
//
// A prime marks a transpose. Each product has the form of one of the forward pass, which `Products` starts
// and waits for.
#pragma once

#include <utility>

#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/logits.cuh"
#include "backends/cuda/device/shared_tile.cuh"
#include "backends/cuda/device/tree_walks.cuh"

namespace cascadekv::cuda {

inline constexpr int kBackwardWarpRows = 16;
inline constexpr int kBackwardWarpgroupRows = 64;

constexpr int backward_threads(const BackwardShape& shape) {
  return shape.rows() / kBackwardWarpRows * kWarpSize;
}

template <typename Products, DType kDType, size_t kShapeIndex, bool kOwnsKeys>
class GradientBlock {
  static constexpr BackwardShape kShape = Products::kBackwardShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim;
  static constexpr int kRows = kShape.rows();
  static constexpr int kColumns = kShape.columns;
  /// The channels of each gradient that this block sums. blockIdx.y says which.
  static constexpr int kWidth = kOwnsKeys ? kDim / kShape.key_slices() : kDim;
  /// The streamed rows that a warp copies. The last warps may have none.
  static constexpr int kWarpColumns = std::max(8, kColumns* kBackwardWarpRows / kRows);
  /// In float16, P and dS are scaled up to 2^15 at most, so that the small ones keep their bits.
  static constexpr bool kIsScaled = kDType == DType::float16;
  static constexpr float kLog2Top = kIsScaled ? 15 : 0;
  static constexpr float kTop = kIsScaled ? 0x1p15F : 1;

  using Column = std::conditional_t<kOwnsKeys, QueryRecord, TreeToken>;
  using KeptPair = SharedTile<kBackwardWarpgroupRows, kDim>[2];
  using Scores = Fragment<kColumns>;

 public:
  /// In each pair, the first array is K or Q, and the second V or dO.
  struct SharedStorage {
    KeptPair kept[kShape.warpgroups];
    SharedTile<kColumns, kDim> streamed[2][2];
    Column columns[2][kColumns];
  };
  static_assert(sizeof(SharedStorage) == kShape.shared_bytes());

  __device__ GradientBlock(const BackwardRun& run, SharedStorage& shared)
      : run_(run),
        arguments_(run.arguments),
        shared_(shared),
        kv_head_(blockIdx.x % arguments_.heads.kv_heads) {
    if constexpr (kIsScaled) {
      const float bound = run.bounds->grad_out_norm * run.bounds->v_norm + run.bounds->delta;
      bound_ = bound < kInfinity ? fmaxf(bound, 0x1p-100F) : 1;
      inverse_bound_ = 1 / bound_;
    }
  }

  __device__ __forceinline__ void run_task() {
    const Heads& heads = arguments_.heads;
    if constexpr (kOwnsKeys) {
      const KeyTask task = run_.key_tasks[blockIdx.x / heads.kv_heads];
      first_ = task.first_key;
      sum(QueryWalk<kColumns>(own_tokens(), task, kv_head_ * heads.group(), heads.group()), task.slot);
    } else {
      first_ = int64_t{(gridDim.x - 1 - blockIdx.x) / heads.kv_heads} * kRows;  // Late queries cost the most.
      sum(KeyWalk<kColumns>(own_tokens(), run_.chain_begins, kv_head_), KeyTask::kNoSlot);
    }
  }

 private:
  /// A key, or a query for one head.
  struct Entry {
    int32_t index;
    int32_t head;
    bool exists;
  };

  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int warpgroup() { return warp() * kBackwardWarpRows / kBackwardWarpgroupRows; }
  /// Within the block, this warp's.
  static __device__ int first_row() { return warpgroup() * kBackwardWarpgroupRows + Products::first_row(); }
  /// Within the block, this thread's `row` of a fragment.
  static __device__ int block_row(int row) { return first_row() + lane() / 4 + 8 * row; }

  /// A row past the last stands for the last token.
  [[nodiscard]] __device__ Entry entry_of(int row) const {
    const int per_token = kOwnsKeys ? 1 : arguments_.heads.group();
    const int64_t index = (first_ + row) / per_token;
    return {static_cast<int32_t>(min(index, int64_t{run_.token_count - 1})),
            kv_head_ * per_token + static_cast<int32_t>((first_ + row) % per_token),
            index < run_.token_count};
  }

  [[nodiscard]] __device__ TreeTile own_tokens() const {
    return {run_.tokens, entry_of(0).index, entry_of(kRows - 1).index + 1, arguments_.window};
  }

  /// A warp starts copying kCount rows of both arrays of a side. Lane i names the i-th, or -1 for zeros.
  template <bool kIsKeys, int kCount, typename Tile>
  __device__ __forceinline__ void gather(Tile (&tiles)[2], int first_row, int32_t row, int32_t head) const {
    const auto source = [&](const RowsView& rows) -> const void* {
      return row < 0 ? nullptr : static_cast<const std::uint16_t*>(rows.data) + rows.offset(row, head);
    };
    const Heads& heads = arguments_.heads;
    tiles[0].template gather<kCount>(first_row, source(kIsKeys ? arguments_.k : arguments_.q), heads.qk_dim);
    tiles[1].template gather<kCount>(first_row, source(kIsKeys ? arguments_.v : arguments_.grad_state.out),
                                     heads.v_dim);
  }

  /// The row of the arrays that this lane names for a step, or -1.
  [[nodiscard]] __device__ int32_t streamed_row(const TreeStep& step) const {
    const int column = warp() * kWarpColumns + lane() % kWarpColumns;
    return column < step.count ? run_.tokens[step.first + column].row : -1;
  }

  __device__ __forceinline__ void fetch(int buffer, const TreeStep& step, int32_t row) const {
    if (warp() * kWarpColumns < kColumns) {
      gather<!kOwnsKeys, kWarpColumns>(shared_.streamed[buffer], warp() * kWarpColumns, row, step.head);
    }
    if (threadIdx.x >= kColumns) return;
    const int32_t index = step.first + min(static_cast<int>(threadIdx.x), step.count - 1);
    const void* record = run_.tokens + index;
    if constexpr (kOwnsKeys) record = run_.records + int64_t{step.head} * run_.token_count + index;
    copy_async(shared_address(&shared_.columns[buffer][threadIdx.x]),
               reinterpret_cast<unsigned long long>(record), true);
  }

  template <typename Walk>
  __device__ __forceinline__ void sum(Walk walk, int32_t slot) {
    const Entry own = entry_of(first_row() + lane() % kBackwardWarpRows);
    gather<kOwnsKeys, kBackwardWarpRows>(kept(), Products::first_row(),
                                         own.exists ? run_.tokens[own.index].row : -1, own.head);
    TreeStep step = walk.next();
    fetch(0, step, streamed_row(step));
    TreeStep next = walk.next();
    int32_t next_row = streamed_row(next);
    if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Entry query = entry_of(block_row(row));
        own_records_[row] = run_.records[int64_t{query.head} * run_.token_count + query.index];
      }
    }

    // Only a task with a slot has more than one span.
    constexpr int kSpanSteps = kOwnsKeys ? kBackwardSpanRows / kColumns : INT32_MAX;
    for (bool is_first_span = true; step.count > 0; is_first_span = false) {
      Fragment<kWidth> grad_qk{};
      Fragment<kWidth> grad_v{};
#pragma unroll 1
      for (int done = 0; done < kSpanSteps && step.count > 0; ++done) {
        wait_for_copies();
        Products::publish_copies();
        __syncthreads();
        if (next.count > 0) fetch(done % 2 ^ 1, next, next_row);
        const TreeStep current = std::exchange(step, std::exchange(next, walk.next()));
        next_row = streamed_row(next);
        add_step(grad_qk, grad_v, current, done % 2);
      }
      store(grad_qk, 0, arguments_.scale * (bound_ / kTop), slot, is_first_span);
      if constexpr (kOwnsKeys) store(grad_v, 1, 1 / kTop, slot, is_first_span);
    }
  }

  [[nodiscard]] __device__ KeptPair& kept() const { return shared_.kept[warpgroup()]; }

  /// This block's channels of a streamed tile.
  static __device__ const SharedTile<kColumns, kWidth>& slice_of(const SharedTile<kColumns, kDim>& tile) {
    return tile.template slice<kWidth>(kWidth < kDim ? blockIdx.y : 0);
  }

  __device__ __forceinline__ void add_step(Fragment<kWidth>& grad_qk, Fragment<kWidth>& grad_v,
                                           const TreeStep& step, int buffer) const {
    const auto& streamed = shared_.streamed[buffer];
    const Column* columns = shared_.columns[buffer] + Scores::first_column();
    const bool is_plain = step.is_all_visible && arguments_.softcap == 0;
    const uint32_t visible = step.is_all_visible ? ~0U : visible_in(step, columns);

    Scores s;
    Scores grad_p;
    PackedFragment<kColumns> packed_p;
    PackedFragment<kColumns> packed_grad_s;
    Products::template start_dots<kDType>(s, kept()[0], streamed[0]);
    Products::template start_dots<kDType>(grad_p, kept()[1], streamed[1]);
    Products::template wait<1>(s);
    if (is_plain) {
      weigh<true>(s, packed_p, columns, visible);
    } else {
      weigh<false>(s, packed_p, columns, visible);
    }
    if constexpr (kOwnsKeys) Products::template start_sums<kDType>(grad_v, packed_p, slice_of(streamed[1]));
    Products::template wait<kOwnsKeys ? 1 : 0>(grad_p);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int index = 0; index < Scores::kPerRow; ++index) {
        const float difference = grad_p.at(row, index) - record_of(row, index, columns).delta;
        s.at(row, index) *= kIsScaled ? difference * inverse_bound_ : difference;
      }
      packed_grad_s.template pack<kDType>(s, row);
    }
    Products::template start_sums<kDType>(grad_qk, packed_grad_s, slice_of(streamed[0]));
    Products::template wait<0>(grad_qk);
    if constexpr (kOwnsKeys) Products::template wait<0>(grad_v);
  }

  /// That of the query of one element.
  [[nodiscard]] __device__ const QueryRecord& record_of(int row, int index, const Column* columns) const {
    if constexpr (kOwnsKeys) {
      return columns[Scores::column(index)];
    } else {
      return own_records_[row];
    }
  }

  /// Bit 16 * row + index says whether that element's query sees its key.
  [[nodiscard]] __device__ uint32_t visible_in(const TreeStep& step, const Column* columns) const {
    uint32_t visible = 0;
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      const int32_t own = entry_of(block_row(row)).index;
      const TreeToken token = run_.tokens[own];
#pragma unroll 4
      for (int index = 0; index < Scores::kPerRow; ++index) {
        const int column = Scores::first_column() + Scores::column(index);
        const int32_t other = step.first + column;
        const Column& record = columns[Scores::column(index)];
        bool sees = column < step.count;
        if constexpr (kOwnsKeys) {
          sees &= own <= other && other < token.subtree_end &&
                  record.position - token.position < arguments_.window;
        } else {
          sees &= other <= own && own < record.subtree_end &&
                  token.position - record.position < arguments_.window;
        }
        visible |= uint32_t{sees} << (16 * row + index);
      }
    }
    return visible;
  }

  /// From q.k in `s`, leaves P in `packed`, and in `s` P times the slope of the soft cap.
  template <bool kIsPlain>
  __device__ __forceinline__ void weigh(Scores& s, PackedFragment<kColumns>& packed, const Column* columns,
                                        uint32_t visible) const {
    const bool is_capped = !kIsPlain && arguments_.softcap != 0;
    const float inverse_cap = is_capped ? 1 / arguments_.softcap : 0;
    const float to_log2 = is_capped ? kLog2E : arguments_.scale * kLog2E;
#pragma unroll
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      const int row = pair % 2;
      float weights[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = pair / 2 * 2 + half;
        float& score = s.at(row, index);
        float slope = 1;
        if (is_capped) {
          const float tanh = tanhf(score * arguments_.scale * inverse_cap);
          score = arguments_.softcap * tanh;
          slope = (1 - tanh) * (1 + tanh);
        }
        // Rounding can put a huge logit above its row's LSE.
        const float offset = fmaf(record_of(row, index, columns).lse, -kLog2E, kLog2Top);
        weights[half] = fast_exp2(min_or_nan(fmaf(score, to_log2, offset), kLog2Top));
        if (!kIsPlain && (visible >> (16 * row + index) & 1) == 0) weights[half] = 0;
        score = kIsPlain ? weights[half] : weights[half] * slope;
      }
      if constexpr (kOwnsKeys) packed.pairs[pair] = pack_pair<kDType>(weights[0], weights[1]);
    }
  }

  /// Writes factor * sums, of dK or dQ if `which` is 0 and else of dV. A later span adds to its slot.
  __device__ __forceinline__ void store(Fragment<kWidth>& sums, int which, float factor, int32_t slot,
                                        bool is_first_span) const {
    const Heads& heads = arguments_.heads;
    const RowsView& target = which == 1  ? arguments_.grad_v
                             : kOwnsKeys ? arguments_.grad_k
                                         : arguments_.grad_q;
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
        offset = (((int64_t{slot} * heads.kv_heads + kv_head_) * 2 + which) * kRows + block_row(row)) * kDim;
      }
      const auto store_as = [&](auto dtype) {
        using Pair = Stored<dtype(), 2>;
#pragma unroll
        for (int index = 0; index < sums.kPerRow; index += 2) {
          if (sums.column(index) >= channels) break;
          Pair& stored = Pair::at(data, offset + first_channel + sums.column(index));
          float values[2] = {sums.at(row, index) * factor, sums.at(row, index + 1) * factor};
          if (dtype() == DType::float32 && !is_first_span) {
            values[0] += stored[0];
            values[1] += stored[1];
          }
          stored = Pair::rounded(values, 1);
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
  const BackwardArguments& arguments_;
  SharedStorage& shared_;
  int32_t kv_head_;
  int64_t first_ = 0;  // The first row: a key, or with a group of G heads, G * query + head.
  float bound_ = 1;    // No |dP - delta| is larger.
  float inverse_bound_ = 1;
  QueryRecord own_records_[2];  // Of this thread's rows, if they are queries.
};

template <typename Products, DType kDType, size_t kShapeIndex, bool kOwnsKeys>
__global__ __launch_bounds__(backward_threads(Products::kBackwardShapes[kShapeIndex])) void gradient_kernel(
    const __grid_constant__ BackwardRun run) {
  using Block = GradientBlock<Products, kDType, kShapeIndex, kOwnsKeys>;
  extern __shared__ __align__(1024) std::byte memory[];
  wait_for_earlier_kernels();
  Block(run, *reinterpret_cast<typename Block::SharedStorage*>(memory)).run_task();
}

template <typename Products, DType kDType, size_t kShapeIndex>
void launch_gradients(const BackwardRun& run, const Queue& queue) {
  constexpr BackwardShape kShape = Products::kBackwardShapes[kShapeIndex];
  constexpr int kShared = kShape.shared_bytes();
  const Heads& heads = run.arguments.heads;
  const auto geometry = [&](int64_t tasks, int slices) {
    return Geometry{dim3(grid_of(tasks * heads.kv_heads).x, slices), backward_threads(kShape), kShared};
  };
  const int64_t query_tasks = ceil_div<int64_t>(int64_t{run.token_count} * heads.group(), kShape.rows());
  launch<gradient_kernel<Products, kDType, kShapeIndex, true>, kShared>(
      queue, geometry(run.key_task_count, kShape.key_slices()), run);
  launch<gradient_kernel<Products, kDType, kShapeIndex, false>, kShared>(queue, geometry(query_tasks, 1),
                                                                         run);
  sum_key_gradients(run, kShape, queue);
}

template <typename Products, size_t kShapeIndex = 0>
void launch_backward(const BackwardRun& run, size_t shape, const Queue& queue) {
  if constexpr (kShapeIndex < Products::kBackwardShapes.size()) {
    if (shape != kShapeIndex) {
      launch_backward<Products, kShapeIndex + 1>(run, shape, queue);
    } else if (run.arguments.heads.dtype == DType::float16) {
      launch_gradients<Products, DType::float16, kShapeIndex>(run, queue);
    } else {
      launch_gradients<Products, DType::bfloat16, kShapeIndex>(run, queue);
    }
  }
}

}  // namespace cascadekv::cuda
