// The running softmax of a warp's rows, over tensor-core accumulators.
#pragma once

#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/rows.cuh"

namespace cascadekv::cuda {

/// Whether scores need more than a positive scale, which can wait until after the maximum.
inline __host__ __device__ bool edits_scores(const AttendArguments& arguments, float scale) {
  return arguments.softcap != 0 || arguments.mask.data != nullptr || scale < 1e-30F;
}

/// Without kMayEdit, edits_scores must be false and the cache unscaled.
template <bool kMayEdit>
class OnlineSoftmax {
  /// The greatest weight starts at 2^13, so that small ones survive rounding to float16.
  static constexpr float kHeadroom = 13;
  /// It may then grow by this power of two before the row is rescaled, so few steps have to.
  static constexpr float kSlack = 2.5;
  /// Past this, an offset is too coarse to keep the weights within float16.
  static constexpr float kCoarse = 0x1p22F;

 public:
  /// `first_row` is the warp's, within the task. It has 8 rows for each of its `halves`.
  __device__ OnlineSoftmax(const Run& run, const Task& task, int first_row, int halves = 2)
      : run_(run), split_(task.item.split), halves_(halves) {
    for_each_half([&](int half) {
      const Row row = rows_[half].row =
          row_of(run.schedule, task, first_row + threadIdx.x % kWarpSize / 4 + 8 * half);
      all_see_begin_ = max(all_see_begin_, row.query.visible_begin);
      all_see_end_ = min(all_see_end_, row.query.visible_end);
    });
  }

  /// Comes first, but after earlier kernels have ended.
  __device__ void read_scales(int kv_head) {
    if constexpr (kMayEdit) {
      scale_ = run_.arguments.scale * run_.arguments.cache.k_scale[kv_head];
      edits_ = edits_scores(run_.arguments, scale_);
      value_scale_ = run_.arguments.cache.v_scale[kv_head];
    }
  }

  /// The first part of a step: turns the products q.k of keys from `first_key` into scores, and finds the
  /// greatest.
  template <int kKeys>
  __device__ __forceinline__ void survey(Fragment<kKeys>& scores, int first_key) {
    if (edits()) for_each_half([&](int half) { edit(scores, half, first_key); });
    if (first_key < all_see_begin_ || first_key + kKeys > all_see_end_) {
      for_each_half([&](int half) { hide_invisible(scores, half, first_key); });
    }
    bool is_unusual = false;
    for_each_half([&](int half) {
      RowState& state = rows_[half];
      state.wanted = fmaf(own_max(scores, half), -to_log2(), kHeadroom);
      is_unusual |= (state.offset - state.wanted > kSlack) | (fabsf(state.offset) > kCoarse);
    });
    is_unusual_ = __any_sync(kAllLanes, is_unusual);
  }

  /// The second part: turns scores into weights, and keeps `sums` on their scale.
  template <DType kDType, int kKeys, int kWeights, int kDim>
  __device__ __forceinline__ void weigh(Fragment<kKeys>& scores, PackedFragment<kWeights>& weights,
                                        Fragment<kDim>& sums) {
    Exponent exponents[2] = {{to_log2(), rows_[0].offset}, {to_log2(), rows_[1].offset}};
    if (is_unusual_) {
      for_each_half([&](int half) {
        lower_offset(half, sums);
        exponents[half] = exponent_for(scores, half);
      });
    }
    for_each_half([&](int half) {
      float added[2] = {};
#pragma unroll
      for (int index = 0; index < scores.kPerRow; ++index) {
        float& score = scores.at(half, index);
        added[index % 2] += score = fast_exp2(fmaf(score, exponents[half].factor, exponents[half].offset));
      }
      rows_[half].total += added[0] + added[1];
      weights.template pack<kDType>(scores, half);
    });
  }

  /// Normalizes the weighted sums of values and writes them out.
  template <DType kDType, int kDim>
  __device__ __forceinline__ void store(Fragment<kDim>& sums) {
#pragma unroll 1
    for (int half = 0; half < halves_; ++half) {
      store_first_row<kDType>(sums);
      rows_[0] = rows_[1];
#pragma unroll
      for (int index = 0; index < sums.kPerRow; ++index) sums.at(0, index) = sums.at(1, index);
    }
  }

 private:
  struct RowState {
    Row row{};
    float offset = kInfinity;  // A weight is 2^(base-2 score + offset). Infinite: no key yet.
    float wanted = kInfinity;  // The offset that this thread's latest scores alone would get.
    float total = 0;           // Of this thread's columns only.
  };

  /// A weight is 2^(factor * score + offset).
  struct Exponent {
    float factor;
    float offset;
  };

  [[nodiscard]] __device__ bool edits() const { return kMayEdit && edits_; }
  [[nodiscard]] __device__ float to_log2() const {
    return edits() ? kLog2E : (kMayEdit ? scale_ : run_.arguments.scale) * kLog2E;
  }

  template <typename Action>
  __device__ __forceinline__ void for_each_half(Action action) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half < halves_) action(half);
    }
  }

  /// A row's offset moves for its own scores alone, so its bits do not depend on the warp's other rows.
  template <int kDim>
  __device__ __forceinline__ void lower_offset(int half, Fragment<kDim>& sums) {
    RowState& state = rows_[half];
    float wanted = fminf(state.wanted, __shfl_xor_sync(kAllLanes, state.wanted, 1));
    wanted = fminf(wanted, __shfl_xor_sync(kAllLanes, wanted, 2));
    if (!(state.offset - wanted > kSlack)) return;
    if (state.offset != kInfinity) {
      const float decay = fast_exp2(wanted - state.offset);
      state.total *= decay;
#pragma unroll
      for (int index = 0; index < sums.kPerRow; ++index) sums.at(half, index) *= decay;
    }
    state.offset = wanted;
  }

  template <int kKeys>
  __device__ __forceinline__ Exponent exponent_for(Fragment<kKeys>& scores, int half) const {
    const float offset = rows_[half].offset == kInfinity ? 0.0F : rows_[half].offset;
    if (fabsf(offset) <= kCoarse) [[likely]]
      return {to_log2(), offset};
    // Rounded like the offset, the greatest score cancels it exactly.
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) {
      scores.at(half, index) = __fadd_rn(fmaf(scores.at(half, index), to_log2(), -kHeadroom), offset);
    }
    return {1, kHeadroom};
  }

  template <int kKeys>
  __device__ __forceinline__ void edit(Fragment<kKeys>& scores, int half, int first_key) const {
    const ScoreEditor editor(run_.arguments, rows_[half].row);
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) scores.at(half, index) *= scale_;
    const bool is_masked = editor.masks_before(first_key + kKeys);
    if (run_.arguments.softcap == 0 && !is_masked) return;
    // Registers cannot be indexed, so each pass edits the first few scores and moves them to the back.
    constexpr int kFew = 8;
#pragma unroll 1
    for (int key = first_key; key < first_key + kKeys; key += scores.column(kFew)) {
      float few[kFew];
#pragma unroll
      for (int index = 0; index < kFew; ++index) few[index] = scores.at(half, index);
      if (run_.arguments.softcap != 0) {
#pragma unroll
        for (float& score : few) score = editor.capped(score);
      }
      if (is_masked) {
        editor.with_mask([&](auto masked) {
#pragma unroll
          for (int index = 0; index < kFew; ++index) {
            few[index] = masked(few[index], key + scores.first_column() + scores.column(index));
          }
        });
      }
#pragma unroll
      for (int index = 0; index < scores.kPerRow; ++index) {
        const int next = index + kFew;
        scores.at(half, index) = next < scores.kPerRow ? scores.at(half, next) : few[next - scores.kPerRow];
      }
    }
  }

  template <int kKeys>
  __device__ __forceinline__ void hide_invisible(Fragment<kKeys>& scores, int half, int first_key) const {
    const int begin = rows_[half].row.query.visible_begin - first_key;
    const int end = rows_[half].row.query.visible_end - first_key;
    const uint32_t visible = scores.indices_before(end) & ~scores.indices_before(begin);
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) {
      if ((visible >> index & 1) == 0) scores.at(half, index) = -kInfinity;
    }
  }

  /// Passes over NaN, which reaches the result through its weight instead.
  template <int kKeys>
  static __device__ __forceinline__ float own_max(Fragment<kKeys>& scores, int half) {
    float peaks[4];
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) {
      peaks[index % 4] = index < 4 ? scores.at(half, index) : fmaxf(peaks[index % 4], scores.at(half, index));
    }
    return fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
  }

  template <DType kDType, int kDim>
  __device__ __forceinline__ void store_first_row(Fragment<kDim>& sums) const {
    const RowState& state = rows_[0];
    float total = state.total;
    total += __shfl_xor_sync(kAllLanes, total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (state.row.is_padding()) return;
    const Target target = target_of(run_, split_, state.row, -state.offset, total, threadIdx.x % 4 == 0);
    const float factor = target.factor * value_scale_;
    int dim = run_.partials.dim;
    asm volatile("" : "+r"(dim));  // Or the comparisons with it are all made ahead, and kept in bits.
    const auto store_pairs = [&](auto* row, auto make_pair) {
#pragma unroll
      for (int index = 0; index < sums.kPerRow; index += 2) {
        const int column = sums.column(index);
        const auto pair = make_pair(sums.at(0, index) * factor, sums.at(0, index + 1) * factor);
        if (column < least_dim(kDim) || column < dim) __stcg(row + column / 2, pair);
      }
    };
    const int64_t offset = target.offset + sums.first_column();
    if (target.dtype == DType::float32) {
      store_pairs(reinterpret_cast<float2*>(static_cast<float*>(target.data) + offset),
                  [](float low, float high) { return make_float2(low, high); });
    } else {
      store_pairs(reinterpret_cast<uint32_t*>(static_cast<Element<kDType>*>(target.data) + offset),
                  [](float low, float high) { return pack_pair<kDType>(low, high); });
    }
  }

  const Run& run_;
  int split_;
  int halves_;
  RowState rows_[2];
  int all_see_begin_ = 0;  // Keys that need no hiding from either of this thread's rows.
  int all_see_end_ = INT32_MAX;
  bool is_unusual_ = false;  // Some row has a new or coarse offset in this step.
  bool edits_ = false;
  float scale_ = 1;
  float value_scale_ = 1;
};

}  // namespace cascadekv::cuda
