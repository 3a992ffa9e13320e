// Attention for many rows, where arithmetic is the limit. Rows lie across the lanes in panels of two vectors,
// so the softmax needs no horizontal step, and both products take K and V as they are stored.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element>
class WideAttention : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

  static constexpr int32_t kPanel = 2 * kLanes;
  static constexpr int32_t kBlock = 96;
  /// 6 x 2 sums and their operands fill sixteen registers. Past 8, the rows' addresses no longer fit in
  /// theirs.
  static constexpr int kStrip = Isa::kRegisters > 16 ? 8 : 6;

  /// The running softmax of one panel.
  struct Panel {
    Floats peaks[2];
    Floats totals[2];
    TileQuery common;    // The keys that every row sees, and the earliest request_end.
    int32_t seen_begin;  // The keys that any row sees.
    int32_t seen_end;
  };

 public:
  WideAttention(const Run& run, const Task& task)
      : run_(run),
        task_(task),
        cache_(run.arguments.cache),
        dim_(cache_.dim),
        // The extra vector keeps a column of the block from falling into a few cache sets.
        pitch_(round_up(dim_, kLanes) + kLanes),
        panel_count_(ceil_div(task.rows(), kPanel)) {
    const size_t tile = static_cast<size_t>(panel_count_) * kPanel * dim_;
    queries_ = thread_scratch(2 * tile + size_t{2} * kBlock * pitch_);
    sums_ = queries_ + tile;
    keys_ = sums_ + tile;
    values_ = keys_ + kBlock * pitch_;
    std::fill_n(queries_, 2 * tile, 0.0F);
  }

  void attend(const Kernels& kernels) {
    const WorkItem& item = task_.item;
    load_queries();
    locate(item.key_begin);
    for (int32_t first = item.key_begin; first < item.key_end; first += kBlock) {
      const KeyBlock block = located_;
      for (int32_t key = 0; key < block.count; ++key) {
        Math::widen(keys_ + key * pitch_, stored(cache_.k, k_offsets_[key]), cache_.k, dim_);
        Math::widen(values_ + key * pitch_, stored(cache_.v, v_offsets_[key]), cache_.v, dim_);
      }
      locate(first + kBlock);
      for (int32_t panel = 0; panel < panel_count_; ++panel) attend_block(panel, block);
    }
    for (int32_t index = 0; index < task_.rows(); ++index) {
      const Panel& panel = panels_[index / kPanel];
      const int32_t half = index % kPanel / kLanes;
      const float* column = column_of(sums_, index);
      for (int32_t channel = 0; channel < dim_; ++channel) keys_[channel] = column[channel * kPanel];
      finish_row(kernels, run_, item, row_of(run_, task_, index),
                 {keys_, shift_for(panel.peaks[half][index % kLanes]) * kLog2E,
                  panel.totals[half][index % kLanes], kLoadDivisor<Element>});
    }
  }

 private:
  [[nodiscard]] float* column_of(float* tile, int32_t row) const {
    return tile + row / kPanel * kPanel * dim_ + row % kPanel;
  }

  [[nodiscard]] const Element* stored(const PagesView& pages, int64_t offset) const {
    return static_cast<const Element*>(pages.data) + offset + task_.slice.kv_head * pages.head_stride;
  }

  void locate(int32_t first) {
    located_ = {first, std::clamp(task_.item.key_end - first, 0, kBlock)};
    prefetched_ = 0;
    if (located_.count > 0) locate_keys(run_, task_.item, located_, k_offsets_.data(), v_offsets_.data());
  }

  /// Called between strips of arithmetic, so that the next block arrives a little at a time.
  void prefetch_some() {
    const int32_t end = std::min(located_.count, prefetched_ + (panel_count_ > 2 ? 1 : 3));
    for (; prefetched_ < end; ++prefetched_) {
      Math::prefetch(stored(cache_.k, k_offsets_[prefetched_]), dim_ * sizeof(Element));
      Math::prefetch(stored(cache_.v, v_offsets_[prefetched_]), dim_ * sizeof(Element));
    }
  }

  void load_queries() {
    for (int32_t index = 0; index < task_.rows(); ++index) {
      const Row row = row_of(run_, task_, index);
      Math::template load_query<Element>(keys_, run_.arguments, row, dim_);
      float* column = column_of(queries_, index);
      for (int32_t channel = 0; channel < dim_; ++channel) column[channel * kPanel] = keys_[channel];

      const TileQuery& query = row.query;
      Panel& panel = panels_[index / kPanel];
      if (index % kPanel == 0) {
        panel = {{broadcast(-kInfinity), broadcast(-kInfinity)},
                 {},
                 query,
                 query.visible_begin,
                 query.visible_end};
      }
      panel.common.visible_begin = std::max(panel.common.visible_begin, query.visible_begin);
      panel.common.visible_end = std::min(panel.common.visible_end, query.visible_end);
      panel.common.request_end = std::min(panel.common.request_end, query.request_end);
      panel.seen_begin = std::min(panel.seen_begin, query.visible_begin);
      panel.seen_end = std::max(panel.seen_end, query.visible_end);
    }
  }

  void attend_block(int32_t index, KeyBlock loaded) {
    Panel& panel = panels_[index];
    const int32_t first = std::max(loaded.first, panel.seen_begin);
    const KeyBlock block{first, std::min(loaded.first + loaded.count, panel.seen_end) - first};
    if (block.count <= 0) return;
    const int32_t skipped = (first - loaded.first) * pitch_;
    const int32_t first_row = index * kPanel;

    multiply<false>(weights_, block.count, {keys_ + skipped, pitch_, 1}, column_of(queries_, first_row),
                    dim_);
    if (needs_edit(run_.arguments, panel.common, block)) {
      for (int32_t lane = 0; lane < std::min(kPanel, task_.rows() - first_row); ++lane) {
        edit_scores(run_.arguments, row_of(run_, task_, first_row + lane), block, weights_ + lane, kPanel);
      }
    }
    for (int half = 0; half < 2; ++half) weigh(panel, half, block.count);
    multiply<true>(column_of(sums_, first_row), dim_, {values_ + skipped, 1, pitch_}, weights_, block.count);
  }

  /// Turns the scores of half a panel into weights, and moves its running state to the new peaks.
  void weigh(Panel& panel, int half, int32_t count) {
    float* scores = weights_ + half * kLanes;
    Floats peak = panel.peaks[half];
    for (int32_t key = 0; key < count; ++key) peak = Math::max(peak, load(scores + key * kPanel));
    const Floats shift = peak == -kInfinity ? Floats{} : peak;
    Floats total{};
    for (int32_t key = 0; key < count; ++key) {
      const Floats weights = Math::exp(load(scores + key * kPanel) - shift);
      store(scores + key * kPanel, weights);
      total += weights;
    }
    decays_[half] = Math::exp(panel.peaks[half] - shift);
    panel.totals[half] = multiply_add(panel.totals[half], decays_[half], total);
    panel.peaks[half] = peak;
  }

  /// A matrix whose elements are broadcast one at a time.
  struct Scalars {
    const float* data;
    int64_t row_stride;
    int64_t depth_stride;
  };

  /// result [rows, kPanel] = left [rows, depth] x right [depth, kPanel], plus the decayed result if kAdds.
  template <bool kAdds>
  void multiply(float* result, int32_t rows, Scalars left, const float* right, int32_t depth) {
    int32_t row = 0;
    const auto strips = [&]<int kRows>(std::integral_constant<int, kRows>) {
      for (; row + kRows <= rows; row += kRows) {
        prefetch_some();
        const Scalars strip{left.data + row * left.row_stride, left.row_stride, left.depth_stride};
        multiply_strip<kRows, kAdds>(result + row * kPanel, strip, right, depth);
      }
    };
    strips(std::integral_constant<int, kStrip>{});
    strips(std::integral_constant<int, 4>{});
    strips(std::integral_constant<int, 2>{});
    strips(std::integral_constant<int, 1>{});
  }

  template <int kRows, bool kAdds>
  [[gnu::always_inline]] void multiply_strip(float* result, Scalars left, const float* right,
                                             int32_t depth) const {
    Floats sums[kRows][2]{};
    for (int32_t step = 0; step < depth; ++step, right += kPanel, left.data += left.depth_stride) {
      const Floats low = load(right);
      const Floats high = load(right + kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Floats scalar = broadcast(left.data[row * left.row_stride]);
        sums[row][0] = multiply_add(scalar, low, sums[row][0]);
        sums[row][1] = multiply_add(scalar, high, sums[row][1]);
      }
    }
#pragma GCC unroll 16
    for (int index = 0; index < 2 * kRows; ++index) {
      float* target = result + index * kLanes;
      const Floats sum = sums[index / 2][index % 2];
      store(target, kAdds ? multiply_add(load(target), decays_[index % 2], sum) : sum);
    }
  }

  const Run& run_;
  const Task& task_;
  const CacheView& cache_;
  int32_t dim_;
  int32_t pitch_;
  int32_t panel_count_;
  float* queries_;  // [panels, dim, kPanel]
  float* sums_;     // [panels, dim, kPanel]
  float* keys_;     // [kBlock, pitch]; before and after the blocks, one row in transit.
  float* values_;   // [kBlock, pitch]
  KeyBlock located_{};
  int32_t prefetched_ = 0;
  std::array<int64_t, kBlock> k_offsets_;
  std::array<int64_t, kBlock> v_offsets_;
  Panel panels_[kMaxTileRows / kPanel];
  Floats decays_[2];
  alignas(64) float weights_[kBlock * kPanel];  // [keys, kPanel]
};

}  // namespace cascadekv::cpu
