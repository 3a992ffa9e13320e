// Attention for many rows, where arithmetic is the limit. Rows lie across the lanes in panels of two vectors,
// so the softmax needs no reduction across lanes, and both products take K and V as they are stored. The last
// panel is one vector wide if its rows fit in that.
#pragma once

#include "backends/cpu/simd/panel_product.h"
#include "backends/cpu/simd/prefetcher.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element>
class WideAttention : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

  static constexpr int32_t kPanel = 2 * kLanes;  // Rows.
  static constexpr int32_t kBlock = 96;          // Keys in one update of the online softmax.
  static constexpr int32_t kKeysPerTick = 16;    // Widening them takes about as long as a strip.

  /// The online softmax state of one panel.
  struct Panel {
    Floats maxima[2];
    Floats totals[2];
    VisibleKeys visible;
  };

 public:
  WideAttention(const Run& run, const Task& task)
      : run_(run),
        task_(task),
        cache_(run.arguments.cache),
        qk_dim_(cache_.qk_dim),
        v_dim_(cache_.v_dim),
        // The extra vector keeps a column of the block from falling into a few cache sets.
        pitch_(round_up(std::max(qk_dim_, v_dim_), kLanes) + kLanes),
        scale_(logit_scale(run.arguments, task.slice.kv_head, kLoadDivisor<Element>)),
        prefetcher_(run, task,
                    kBlock / kKeysPerTick +
                        ceil_div(task.rows(), kPanel) * ((kBlock + v_dim_) / PanelProduct<Isa, 2>::kStrip)) {
    const size_t rows = round_up(task.rows(), kLanes);
    queries_ = thread_scratch(rows * (qk_dim_ + v_dim_) + size_t{2} * kBlock * pitch_);
    sums_ = queries_ + rows * qk_dim_;
    keys_ = sums_ + rows * v_dim_;
    values_ = cache_.is_latent() ? keys_ : keys_ + kBlock * pitch_;
    std::fill_n(queries_, rows * (qk_dim_ + v_dim_), 0.0F);
  }

  void attend(const Kernels& kernels) {
    const WorkItem& item = task_.item;
    load_queries();
    while (true) {
      const auto& block = prefetcher_.advance();
      if (block.count == 0) break;
      for (int32_t key = 0; key < block.count; ++key) {
        Math::widen(keys_ + key * pitch_, block.keys[key], cache_.k, qk_dim_);
        if (values_ != keys_) Math::widen(values_ + key * pitch_, block.values[key], cache_.v, v_dim_);
        if (key % kKeysPerTick == 0) prefetcher_.tick();
      }
      for (int32_t row = 0; row < task_.rows(); row += kPanel) {
        width_at(row) == kPanel ? attend_block<2>(row, block) : attend_block<1>(row, block);
      }
    }
    for (int32_t index = 0; index < task_.rows(); ++index) {
      const Panel& panel = panels_[index / kPanel];
      const int32_t half = index % kPanel / kLanes;
      const float* column = column_of(sums_, v_dim_, index);
      const int32_t width = width_at(index);
      for (int32_t channel = 0; channel < v_dim_; ++channel) keys_[channel] = column[channel * width];
      finish_row(kernels, run_, item, row_of(run_, task_, index),
                 {keys_, shift_for(panel.maxima[half][index % kLanes]), panel.totals[half][index % kLanes],
                  kLoadDivisor<Element>});
    }
  }

 private:
  /// The width in lanes of the panel that holds a row.
  [[nodiscard]] int32_t width_at(int32_t row) const {
    return task_.rows() - row / kPanel * kPanel > kLanes ? kPanel : kLanes;
  }

  /// Where a row starts in a tile of [panels, dim, width].
  static float* column_of(float* tile, int32_t dim, int32_t row) {
    return tile + row / kPanel * kPanel * dim + row % kPanel;
  }

  void load_queries() {
    for (int32_t index = 0; index < task_.rows(); ++index) {
      const Row row = row_of(run_, task_, index);
      Math::load_query(keys_, run_.arguments, row, scale_.early, qk_dim_);
      float* column = column_of(queries_, qk_dim_, index);
      const int32_t width = width_at(index);
      for (int32_t channel = 0; channel < qk_dim_; ++channel) column[channel * width] = keys_[channel];

      Panel& panel = panels_[index / kPanel];
      if (index % kPanel == 0) panel = {{broadcast(-kInfinity), broadcast(-kInfinity)}, {}, {}};
      panel.visible.include(row.query);
    }
  }

  template <int kVectors>
  void attend_block(int32_t first_row, KeyBlock loaded) {
    constexpr int32_t kWidth = kVectors * kLanes;
    Panel& panel = panels_[first_row / kPanel];
    const KeyBlock block = panel.visible.within(loaded);
    if (block.count <= 0) return;
    const int32_t skipped = (block.first - loaded.first) * pitch_;

    using Product = PanelProduct<Isa, kVectors>;
    const auto tick = [this] { prefetcher_.tick(); };
    Product::template multiply<false>(weights_, block.count, {keys_ + skipped, pitch_, 1},
                                      column_of(queries_, qk_dim_, first_row), qk_dim_, nullptr, tick);
    Math::scale_and_cap(weights_, block.count * kWidth, scale_.late, run_.arguments.softcap);
    if (needs_masking(run_.arguments, panel.visible.common, block)) {
      for (int32_t lane = 0; lane < std::min(kWidth, task_.rows() - first_row); ++lane) {
        apply_masks(run_.arguments, row_of(run_, task_, first_row + lane), block, weights_ + lane, kWidth);
      }
    }
    for (int half = 0; half < kVectors; ++half) online_softmax<kWidth>(panel, half, block.count);
    Product::template multiply<true>(column_of(sums_, v_dim_, first_row), v_dim_,
                                     {values_ + skipped, 1, pitch_}, weights_, block.count, rescales_, tick);
  }

  /// Turns the logits of one vector of rows into weights, and updates their running maxima and totals.
  template <int32_t kWidth>
  void online_softmax(Panel& panel, int half, int32_t count) {
    float* logits = weights_ + half * kLanes;
    Floats maximum = panel.maxima[half];
    for (int32_t key = 0; key < count; ++key) maximum = Math::max(maximum, load(logits + key * kWidth));
    const Floats shift = maximum == -kInfinity ? Floats{} : maximum;
    Floats total{};
    for (int32_t key = 0; key < count; ++key) {
      const Floats weights = Math::exp(load(logits + key * kWidth) - shift);
      store(logits + key * kWidth, weights);
      total += weights;
    }
    rescales_[half] = Math::exp(panel.maxima[half] - shift);
    panel.totals[half] = multiply_add(panel.totals[half], rescales_[half], total);
    panel.maxima[half] = maximum;
  }

  const Run& run_;
  const Task& task_;
  const CacheView& cache_;
  int32_t qk_dim_;
  int32_t v_dim_;
  int32_t pitch_;
  LogitScale scale_;
  Prefetcher<Isa, Element, kBlock> prefetcher_;
  float* queries_;  // [panels, qk_dim, width]
  float* sums_;     // [panels, v_dim, width]
  float* keys_;     // [kBlock, pitch]. Before and after the blocks, one query or result.
  float* values_;   // [kBlock, pitch]. In a latent cache, the keys.
  Panel panels_[kMaxTileRows / kPanel];
  Floats rescales_[2];
  alignas(64) float weights_[kBlock * kPanel];  // [keys, width]: first logits, then softmax weights.
};

}  // namespace cascadekv::cpu
