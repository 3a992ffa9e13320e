// The running softmax of a warp's 16 rows, over tensor-core accumulators. mma.sync and wgmma lay them out
// alike.
#pragma once

#include "backends/cuda/device/rows.cuh"

namespace cascadekv::cuda {

/// A thread's part of a [16, kColumns] float32 matrix: rows lane / 4 (half 0) and lane / 4 + 8 (half 1),
/// and in each of them two adjacent columns out of every eight.
template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / 4;

  float values[kColumns / 2];

  __device__ float& at(int half, int index) { return values[index / 2 * 4 + half * 2 + index % 2]; }
  /// The column of `index`, counted from the thread's first.
  static constexpr __device__ int column(int index) { return index / 2 * 8 + index % 2; }
  static __device__ int first_column() { return threadIdx.x % 4 * 2; }
};

/// The same matrix in 16 bits, as the left operand of a product: four registers for every 16 columns.
template <int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  template <DType kDType>
  __device__ __forceinline__ void pack(const Fragment<kColumns>& source) {
#pragma unroll
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      pairs[pair] = pack_pair<kDType>(source.values[2 * pair], source.values[2 * pair + 1]);
    }
  }
};

/// Whether scores need more than a positive scale, which can wait until after the maximum.
inline __host__ __device__ bool edits_scores(const AttendArguments& arguments) {
  return arguments.softcap != 0 || arguments.mask.data != nullptr || arguments.scale < 1e-30F;
}

/// Without kMayEdit, edits_scores must be false.
template <bool kMayEdit>
class OnlineSoftmax {
  /// The greatest weight is 2^14, so that small ones survive rounding to float16.
  static constexpr float kHeadroom = 14;
  /// Past this, an offset is too coarse to keep the weights within float16.
  static constexpr float kCoarse = 0x1p22F;

 public:
  /// `first_row` is the warp's, within the task.
  __device__ OnlineSoftmax(const Run& run, const Task& task, int first_row)
      : run_(run), split_(task.item.split) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = row_of(run.schedule, task, first_row + threadIdx.x % kWarpSize / 4 + 8 * half);
    }
  }

  /// Turns the products q.k of keys from `first_key` into weights. Earlier sums are stale until `rescale`.
  template <int kKeys>
  __device__ __forceinline__ void weigh(Fragment<kKeys>& scores, int first_key) {
    const bool edits = kMayEdit && edits_scores(run_.arguments);
    const float to_log2 = edits ? kLog2E : run_.arguments.scale * kLog2E;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (edits) edit(scores, half, first_key);
      hide_invisible(scores, half, first_key);
    }
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lowest = fminf(offsets_[half], fmaf(row_max(scores, half), -to_log2, kHeadroom));
      offsets[half] = lowest == kInfinity ? 0.0F : lowest;
      decays_[half] = fast_exp2(offsets[half] - offsets_[half]);
      offsets_[half] = lowest;
    }
    if (fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kCoarse) [[unlikely]] {
      // Rounded like the offset, the greatest score cancels it exactly.
      exponentiate(scores, [&](float score, int half) {
        return __fadd_rn(fmaf(score, to_log2, kHeadroom), offsets[half]) + kHeadroom;
      });
    } else {
      exponentiate(scores, [&](float score, int half) { return fmaf(score, to_log2, offsets[half]); });
    }
  }

  template <int kDim>
  __device__ __forceinline__ void rescale(Fragment<kDim>& sums) const {
    if (__all_sync(kAllLanes, decays_[0] == 1.0F && decays_[1] == 1.0F)) return;
#pragma unroll
    for (int index = 0; index < kDim / 2; ++index) sums.values[index] *= decays_[index / 2 % 2];
  }

  /// Normalizes the weighted sums of values and writes them out.
  template <DType kDType, int kDim>
  __device__ __forceinline__ void store(Fragment<kDim>& sums) const {
    const int dim = run_.partials.dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half];
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (rows_[half].is_padding()) continue;
      const Target target =
          target_of(run_, split_, rows_[half], -offsets_[half], total, threadIdx.x % 4 == 0);
      const auto store_pairs = [&](auto* row, auto make_pair) {
#pragma unroll
        for (int index = 0; index < sums.kPerRow; index += 2) {
          const auto pair =
              make_pair(sums.at(half, index) * target.factor, sums.at(half, index + 1) * target.factor);
          if (dim == kDim || sums.column(index) < dim) __stcg(row + sums.column(index) / 2, pair);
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
  }

 private:
  template <int kKeys>
  __device__ __forceinline__ void edit(Fragment<kKeys>& scores, int half, int first_key) const {
    const ScoreEditor editor(run_.arguments, rows_[half]);
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) scores.at(half, index) *= run_.arguments.scale;
    if (run_.arguments.softcap != 0) {
#pragma unroll
      for (int index = 0; index < scores.kPerRow; ++index)
        scores.at(half, index) = editor.capped(scores.at(half, index));
    }
    if (editor.masks_before(first_key + kKeys)) {
#pragma unroll
      for (int index = 0; index < scores.kPerRow; ++index) {
        const int key = first_key + scores.first_column() + scores.column(index);
        scores.at(half, index) = editor.masked(scores.at(half, index), key);
      }
    }
  }

  template <int kKeys>
  __device__ __forceinline__ void hide_invisible(Fragment<kKeys>& scores, int half, int first_key) const {
    const int begin = rows_[half].query.visible_begin - first_key;
    const int end = rows_[half].query.visible_end - first_key;
    if (begin <= 0 && end >= kKeys) return;
    const int own_begin = begin - scores.first_column();
    const int own_end = end - scores.first_column();
#pragma unroll
    for (int index = 0; index < scores.kPerRow; ++index) {
      if (scores.column(index) < own_begin || scores.column(index) >= own_end)
        scores.at(half, index) = -kInfinity;
    }
  }

  /// Passes over NaN, which reaches the result through its weight instead.
  template <int kKeys>
  static __device__ __forceinline__ float row_max(Fragment<kKeys>& scores, int half) {
    float peaks[2] = {scores.at(half, 0), scores.at(half, 1)};
#pragma unroll
    for (int index = 2; index < scores.kPerRow; ++index)
      peaks[index % 2] = fmaxf(peaks[index % 2], scores.at(half, index));
    float peak = fmaxf(peaks[0], peaks[1]);
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
    return fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
  }

  template <int kKeys, typename Exponent>
  __device__ __forceinline__ void exponentiate(Fragment<kKeys>& scores, Exponent exponent) {
    float added[2] = {};
#pragma unroll
    for (int index = 0; index < kKeys / 2; ++index) {
      const int half = index / 2 % 2;
      scores.values[index] = fast_exp2(exponent(scores.values[index], half));
      added[half] += scores.values[index];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) totals_[half] = fmaf(totals_[half], decays_[half], added[half]);
  }

  const Run& run_;
  int split_;
  Row rows_[2];
  float offsets_[2] = {kInfinity, kInfinity};  // A weight is 2^(base-2 score + offset). Infinite: no key yet.
  float totals_[2] = {};                       // Of this thread's columns only.
  float decays_[2] = {};
};

}  // namespace cascadekv::cuda
