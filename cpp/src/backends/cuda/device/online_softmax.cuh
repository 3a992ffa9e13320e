// The online softmax of a warp's rows, over tensor-core accumulators. A step over one tile of keys is
//
//   S = Q K^T
//   to_logits(S)      applies the options, and makes hidden keys -inf
//   weigh(S, P, O)    P = 2^(logit + offset), where offset falls as the maximum grows; O is rescaled
//   O += P V
//
// and the epilogue, store(O), divides by the row sums of P. Each thread has a part of two rows.
#pragma once

#include <algorithm>
#include <functional>

#include "backends/cuda/device/carry.cuh"
#include "backends/cuda/device/epilogue.cuh"
#include "backends/cuda/device/features.h"
#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/logits.cuh"

namespace cascadekv::cuda {

template <int kVDim>
using OutputCarry = Carry<Fragment<kVDim>::kPerRow * 2>;

struct DoNothing {
  __device__ void operator()() const {}
};

/// kFeatures must include features_of(run.arguments). Unless it kKeepsRows in registers, it looks them up
/// again for the epilogue, and for each step that hides or masks keys.
template <Features kFeatures, bool kKeepsRows = !includes(kFeatures, Features::bias)>
class OnlineSoftmax {
  static constexpr bool kHasScales = includes(kFeatures, Features::scales);
  static constexpr bool kHasSoftcap = includes(kFeatures, Features::softcap);
  static constexpr bool kHasMask = includes(kFeatures, Features::mask);
  static constexpr bool kHasBias = includes(kFeatures, Features::bias);
  static constexpr bool kHasAlibi = includes(kFeatures, Features::alibi);
  static constexpr bool kChangesEveryStep = kHasScales || kHasSoftcap || kHasAlibi;

  /// A row's largest weight starts at 2^12 instead of 1, so that small ones survive rounding to float16.
  static constexpr float kLog2TopWeight = 12;
  /// The row is rescaled only once that weight has grown by 2^3.5, which is rare and still fits in float16.
  static constexpr float kRescaleThreshold = 3.5;
  /// Just under 2^15.5, and exact in both 16-bit types. A weight that calls for a rescale rounds to no less.
  static constexpr float kSafeWeight = 46080;
  /// Past this, the rounding error of an offset could by itself take a weight out of float16's range.
  static constexpr float kHugeOffset = 0x1p22F;
  /// Up to this, that error is too small to hide a rescale behind a safe weight.
  static constexpr float kLargestBetOffset = 0x1p16F;

 public:
  /// `first_row` is the warp's, within the task. A thread has `live_rows` rows, so its warp 8 times as many.
  __device__ OnlineSoftmax(const Run& run, const Task& task, int first_row, int live_rows = 2)
      : run_(run), task_(task), first_row_(first_row), live_rows_(live_rows) {
    for_each_row([&](int row) {
      const Row own = look_up(row);
      if constexpr (kKeepsRows) rows_[row] = own;
      plain_begin_ = max(plain_begin_, own.query.visible_begin);
      plain_end_ = min(plain_end_, own.query.visible_end);
      if constexpr (kHasMask || kHasBias) {
        plain_end_ = min(plain_end_, MaskRow::begin_of(run.arguments, own));
        MaskRow(run.arguments, own).prefetch(task.item.key_begin, task.item.key_end);
      }
    });
  }

  /// Must follow the PDL wait, since an earlier kernel may write the scales.
  __device__ void read_scales(int kv_head) {
    if constexpr (kHasScales) {
      scale_ = run_.arguments.scale * run_.arguments.cache.k_scale[kv_head];
      v_scale_ = run_.arguments.cache.v_scale[kv_head];
    }
  }

  /// `s` holds q.k for the keys from `first_key`.
  template <int kKeys>
  __device__ __forceinline__ void to_logits(Fragment<kKeys>& s, int first_key) {
    const auto apply = [&](int row) { states_[row].has_logits = apply_options(s, row, first_key); };
    if constexpr (kChangesEveryStep) for_each_row(apply);
    if (first_key < plain_begin_ || first_key + kKeys > plain_end_) {
      if constexpr (!kChangesEveryStep) for_each_row(apply);  // A mask that has begun goes on to the end.
      for_each_row([&](int row) { hide_invisible(s, row, first_key); });
    }
  }

  /// Turns `s` into the weights `p`, and keeps `o` on their scale. Until it has called take_over(), it leaves
  /// `p` and `o` alone, so the tensor cores may be using them.
  template <DType kDType, int kKeys, int kVDim, typename Action = DoNothing>
  __device__ __forceinline__ void weigh(Fragment<kKeys>& s, PackedFragment<kKeys>& p, Fragment<kVDim>& o,
                                        Action take_over = {}) {
    Exponent exponents[2] = {{to_log2(0), states_[0].offset}, {to_log2(1), states_[1].offset}};
    float fitting[2];
    bool needs_rescale = false;
    for_each_row([&](int row) {
      const float offset = states_[row].offset;
      fitting[row] = fitting_offset(s, row);
      needs_rescale |= (offset - fitting[row] > kRescaleThreshold) | (fabsf(offset) > kHugeOffset);
    });
    take_over();
    if (__any_sync(kAllLanes, needs_rescale)) {
      for_each_row([&](int row) { exponents[row] = rescale(s, row, fitting[row], o); });
    }
    for_each_row([&](int row) {
      float sums[2];
      exponentiate<kDType>(s, p, row, 0, s.kPerRow, exponents[row], sums);
      states_[row].row_sum += sums[0] + sums[1];
    });
  }

  /// Gives the same bits, but bets that no row needs a rescale, and finds the maxima only if a weight turns
  /// out too large.
  template <DType kDType, int kKeys, int kVDim, typename Action = DoNothing>
  __device__ __forceinline__ void weigh_speculatively(Fragment<kKeys>& s, PackedFragment<kKeys>& p,
                                                      Fragment<kVDim>& o, Action take_over = {}) {
    constexpr int kHalf = Fragment<kKeys>::kPerRow / 2;
    PackedFragment<kKeys> next;
    float sums[2][2];
    uint32_t heaviest = 0;
    const auto weigh_half = [&](int begin) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Exponent exponent{to_log2(row), states_[row].offset};
        heaviest = exponentiate<kDType>(s, next, row, begin, begin + kHalf, exponent, sums[row], heaviest);
      }
    };
    if (can_bet_) {
      weigh_half(0);
    } else if constexpr (kHasMask || kHasBias) {
      // Left unset, these hold their registers through the whole step, and a mask's code needs them.
      next = {};
      sums[0][0] = sums[0][1] = sums[1][0] = sums[1][1] = 0;
    }
    take_over();
    if (can_bet_) {
      weigh_half(kHalf);
      p = next;
      const uint32_t safe = pack_pair<kDType>(kSafeWeight, 0);
      if (__all_sync(kAllLanes, heaviest >> 16 < safe && (heaviest & 0xffff) < safe)) [[likely]] {
        for (int row = 0; row < 2; ++row) states_[row].row_sum += sums[row][0] + sums[row][1];
        return;
      }
    }
    weigh<kDType>(s, p, o);
    const float largest = fmaxf(fabsf(states_[0].offset), fabsf(states_[1].offset));
    can_bet_ = __all_sync(kAllLanes, largest <= kLargestBetOffset);
  }

  /// What the steps have found so far.
  struct alignas(16) Progress {
    float offsets[2];
    float row_sums[2];
  };

  [[nodiscard]] __device__ Progress progress() const {
    return {{states_[0].offset, states_[1].offset}, {states_[0].row_sum, states_[1].row_sum}};
  }

  /// Stands for to_logits and weigh, where another thread has run those on the same rows and keys.
  template <int kVDim>
  __device__ __forceinline__ void follow(const Progress& progress, Fragment<kVDim>& o) {
    for_each_row([&](int row) {
      if (states_[row].offset != progress.offsets[row]) move_offset(row, progress.offsets[row], o);
      states_[row].row_sum = progress.row_sums[row];
    });
  }

  /// Ends a span of keys: see carry.cuh.
  template <int kVDim>
  __device__ __forceinline__ void end_span(Fragment<kVDim>& o, OutputCarry<kVDim>& carry, SpanEnd end) {
    // Of every four values of a fragment, two are in the first row and two in the second.
    Quad row_sums{states_[0].row_sum, 0, states_[1].row_sum, 0};
    const Quad offsets{states_[0].offset, states_[0].offset, states_[1].offset, states_[1].offset};
    carry.exchange(o.values, row_sums, offsets, end);
    states_[0].row_sum = row_sums.items[0];
    states_[1].row_sum = row_sums.items[2];
  }

  /// The epilogue, for the channels from `first_channel` on. Its loop stays rolled to save code, so the
  /// second row moves into the first's registers.
  template <DType kDType, int kVDim>
  __device__ __forceinline__ void store(Fragment<kVDim>& o, int first_channel = 0) {
#pragma unroll 1
    for (int row = 0; row < live_rows_; ++row) {
      store_first_row<kDType>(o, kKeepsRows ? rows_[0] : look_up(row), first_channel);
      states_[0] = states_[1];
      rows_[0] = rows_[1];
#pragma unroll
      for (int index = 0; index < o.kPerRow; ++index) o.at(0, index) = o.at(1, index);
    }
  }

 private:
  /// A weight is 2^(factor * score + offset).
  struct Exponent {
    float factor;
    float offset;
  };

  struct RowState {
    float offset = kInfinity;  // A weight is 2^(base-2 logit + offset). Infinite before the first key.
    float row_sum = 0;         // Of this thread's columns only.
    bool has_logits = false;   // In this step. Otherwise the row is still q.k.
  };

  [[nodiscard]] __device__ Row look_up(int row) const {
    return row_of(run_.schedule, task_, unhoisted(first_row_) + threadIdx.x % kWarpSize / 4 + 8 * row);
  }
  [[nodiscard]] __device__ Row row_at(int row) const { return kKeepsRows ? rows_[row] : look_up(row); }

  [[nodiscard]] __device__ float scale() const { return kHasScales ? scale_ : run_.arguments.scale; }
  [[nodiscard]] __device__ bool is_mask_boolean() const {
    return kHasMask && (!kHasBias || run_.arguments.mask.dtype == DType::boolean);
  }
  /// Turns what to_logits leaves in a row of S into base-2 logits.
  [[nodiscard]] __device__ float to_log2(int row) const {
    return states_[row].has_logits ? kLog2E : scale() * kLog2E;
  }

  template <typename Action>
  __device__ __forceinline__ void for_each_row(Action action) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (row < live_rows_) action(row);
    }
  }

  /// A row's indices from `begin` to `end`. Returns the greatest of `heaviest` and their pairs, half by half:
  /// no weight is negative, so they compare as integers.
  template <DType kDType, int kKeys>
  static __device__ __forceinline__ uint32_t exponentiate(Fragment<kKeys>& s, PackedFragment<kKeys>& p,
                                                          int row, int begin, int end, Exponent exponent,
                                                          float (&sums)[2], uint32_t heaviest = 0) {
#pragma unroll
    for (int index = begin; index < end; index += 2) {
      float weights[2];
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        weights[part] = fast_exp2(fmaf(s.at(row, index + part), exponent.factor, exponent.offset));
        sums[part] = index == 0 ? weights[part] : sums[part] + weights[part];
      }
      p.pairs[index + row] = pack_pair<kDType>(weights[0], weights[1]);
      if (index % 4 == 2) heaviest = __vimax3_u16x2(heaviest, p.pairs[index + row - 2], p.pairs[index + row]);
    }
    return heaviest;
  }

  /// The offset that this thread's logits of this step alone would get.
  template <int kKeys>
  __device__ __forceinline__ float fitting_offset(Fragment<kKeys>& s, int row) const {
    return fmaf(thread_max(s, row), -to_log2(row), kLog2TopWeight);
  }

  /// A row's offset moves for its own logits alone, so its bits do not depend on the warp's other rows.
  template <int kKeys, int kVDim>
  __device__ __forceinline__ Exponent rescale(Fragment<kKeys>& s, int row, float fitting,
                                              Fragment<kVDim>& o) {
    float offset = fminf(fitting, __shfl_xor_sync(kAllLanes, fitting, 1));
    offset = fminf(offset, __shfl_xor_sync(kAllLanes, offset, 2));
    if (states_[row].offset - offset > kRescaleThreshold) move_offset(row, offset, o);
    return exponent_for(s, row);
  }

  template <int kVDim>
  __device__ __forceinline__ void move_offset(int row, float offset, Fragment<kVDim>& o) {
    RowState& state = states_[row];
    if (state.offset != kInfinity) {
      const float factor = fast_exp2(offset - state.offset);
      state.row_sum *= factor;
#pragma unroll
      for (int index = 0; index < o.kPerRow; ++index) o.at(row, index) *= factor;
    }
    state.offset = offset;
  }

  template <int kKeys>
  __device__ __forceinline__ Exponent exponent_for(Fragment<kKeys>& s, int row) const {
    const float offset = states_[row].offset == kInfinity ? 0.0F : states_[row].offset;
    if (fabsf(offset) <= kHugeOffset) [[likely]] {
      return {to_log2(row), offset};
    }
    // Each logit is rounded just as the offset was, so the largest cancels it exactly.
#pragma unroll
    for (int index = 0; index < s.kPerRow; ++index) {
      s.at(row, index) = __fadd_rn(fmaf(s.at(row, index), to_log2(row), -kLog2TopWeight), offset);
    }
    return {1, kLog2TopWeight};
  }

  /// Applies the scale, the soft cap, ALiBi and an additive mask. With only a scale it returns false: the row
  /// stays q.k, and the scale is left to the exponent.
  template <int kKeys>
  __device__ __forceinline__ bool apply_options(Fragment<kKeys>& s, int row, int first_key) const {
    const bool has_bias = kHasBias && !is_mask_boolean() && first_key + kKeys > plain_end_ &&
                          MaskRow::begin_of(run_.arguments, row_at(row)) < first_key + kKeys;
    const bool has_alibi = kHasAlibi && run_.arguments.alibi_slopes != nullptr;
    bool needs_cap = kHasSoftcap && run_.arguments.softcap != 0;
    if (!needs_cap && !has_bias && !has_alibi && (!kHasScales || is_foldable(scale_))) return false;
#pragma unroll
    for (int index = 0; index < s.kPerRow; ++index) s.at(row, index) *= scale();
    const SoftCap softcap(run_.arguments.softcap);
    if (needs_cap && softcap.is_small(thread_max(s, row, [](float logit) { return fabsf(logit); }))) {
#pragma unroll
      for (int index = 0; index < s.kPerRow; ++index) {
        s.at(row, index) = softcap.apply_to_small(s.at(row, index));
      }
      needs_cap = false;
    }
    if (!needs_cap && !has_bias && !has_alibi) return true;
    const Row own = unhoisted(row_at(row));
    const MaskRow mask(run_.arguments, own);
    // The loop stays rolled to save code. Registers cannot be indexed, so each pass takes the row's first
    // kBatch logits and rotates them to its back.
    constexpr int kBatch = std::min(kHasBias ? 8 : 4, kKeys / 4);
#pragma unroll 1
    for (int key = first_key; key < first_key + kKeys; key += s.column(kBatch)) {
      float logits[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) logits[index] = s.at(row, index);
      if (needs_cap) {
#pragma unroll
        for (float& logit : logits) logit = softcap.apply_quickly(logit);
      }
      if (has_alibi) {
        const Alibi alibi(run_.arguments, own);
#pragma unroll
        for (int index = 0; index < kBatch; ++index) {
          logits[index] = alibi.apply(logits[index], key + s.first_column() + s.column(index));
        }
      }
      if (has_bias && mask.covers_some(key, key + s.column(kBatch))) {
        mask.visit_biases([&](auto biased) {
#pragma unroll
          for (int index = 0; index < kBatch; ++index) {
            logits[index] = biased(logits[index], key + s.first_column() + s.column(index));
          }
        });
      }
#pragma unroll
      for (int index = 0; index < s.kPerRow; ++index) {
        const int next = index + kBatch;
        s.at(row, index) = next < s.kPerRow ? s.at(row, next) : logits[next - s.kPerRow];
      }
    }
    return true;
  }

  /// Causal attention, a sliding window and the item's own ends all come down to the row's visible interval.
  template <int kKeys>
  __device__ __forceinline__ void hide_invisible(Fragment<kKeys>& s, int row, int first_key) const {
    const Row own = row_at(row);
    const int begin = own.query.visible_begin - first_key;
    const int end = own.query.visible_end - first_key;
    const uint32_t masked = is_mask_boolean() ? masked_indices<kKeys>(own, first_key) : 0;
    s.keep(row, s.indices_before(end) & ~s.indices_before(begin) & ~masked, -kInfinity);
  }

  /// A bit for each of the row's indices that a boolean mask hides. A batch's loads are in flight together.
  template <int kKeys>
  __device__ __forceinline__ uint32_t masked_indices(const Row& own, int first_key) const {
    using Scores = Fragment<kKeys>;
    constexpr int kBatch = std::min(8, Scores::kPerRow);
    const MaskRow mask(run_.arguments, unhoisted(own));
    uint32_t masked = 0;
#pragma unroll 1
    for (int first = 0, key = first_key; first < Scores::kPerRow;
         first += kBatch, key += Scores::column(kBatch)) {
      if (!mask.covers_some(key, key + Scores::column(kBatch))) continue;
      uint32_t batch = 0;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        batch |= mask.hides(key + Scores::first_column() + Scores::column(index)) << index;
      }
      masked |= batch << first;
    }
    return masked;
  }

  /// Skips NaN, which reaches the result through its weight instead.
  template <int kKeys, typename Projection = std::identity>
  static __device__ __forceinline__ float thread_max(Fragment<kKeys>& s, int row, Projection project = {}) {
    float maxima[4];
#pragma unroll
    for (int index = 0; index < s.kPerRow; ++index) {
      const float value = project(s.at(row, index));
      maxima[index % 4] = index < 4 ? value : fmaxf(maxima[index % 4], value);
    }
    return fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  }

  template <DType kDType, int kVDim>
  __device__ __forceinline__ void store_first_row(Fragment<kVDim>& o, const Row& own,
                                                  int first_channel) const {
    const RowState& state = states_[0];
    float row_sum = state.row_sum;
    row_sum += __shfl_xor_sync(kAllLanes, row_sum, 1);
    row_sum += __shfl_xor_sync(kAllLanes, row_sum, 2);
    Target target{.dtype = DType::float32};
    int v_dim = 0;  // A row of padding stores nothing.
    if (!own.is_padding()) {
      const bool writes_lse = threadIdx.x % 4 == 0 && first_channel == 0;
      target = target_of(run_, task_.item.split, own, -state.offset, row_sum, writes_lse);
      v_dim = run_.arguments.cache.v_dim - first_channel;
    }
    // Two multiplications, since the product of the factor and a small scale would underflow.
#pragma unroll
    for (int index = 0; index < o.kPerRow; ++index)
      o.at(0, index) = o.at(0, index) * target.factor * v_scale_;
    const int64_t offset = target.offset + first_channel;
    const bool is_float32 = target.dtype == DType::float32;
    if (__any_sync(kAllLanes, !is_float32)) {
      o.template store_rounded<kDType>(0, static_cast<Element<kDType>*>(target.data) + offset,
                                       is_float32 ? 0 : v_dim);
    }
    if (is_float32) o.store(0, static_cast<float*>(target.data) + offset, v_dim);
  }

  const Run& run_;
  Row rows_[2]{};
  Task task_;
  int first_row_;
  int live_rows_;
  RowState states_[2];
  int plain_begin_ = 0;  // The keys that neither of this thread's rows has to hide or mask.
  int plain_end_ = INT32_MAX;
  bool can_bet_ = false;  // The warp has 16 rows, and each has an offset of modest size.
  float scale_ = 1;
  float v_scale_ = 1;
};

}  // namespace cascadekv::cuda
