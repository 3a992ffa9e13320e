// Attention for many 16-bit rows, with both products in pairs of bfloat16. A block of K and V is laid out
// in tiles once. Each panel of rows then computes Q K^T, the online softmax and P V over it. In the softmax,
// keys lie across the vector lanes.
#pragma once

#include "backends/cpu/simd/pair_operands.h"
#include "backends/cpu/simd/prefetcher.h"

namespace cascadekv::cpu {
namespace {

/// A thread holds a Multiplier for as long as it multiplies.
template <typename Multiplier, typename Query, typename Element>
class PairAttention : VectorMath<Avx512> {
  static constexpr int32_t kPanel = 2 * kTileSide;  // Rows.
  static constexpr int32_t kBlock = 256;            // Keys in one update of the online softmax.
  /// The weights are as precise as the queries.
  static constexpr int kRowParts = kPartsOf<Query>;
  static constexpr int kKeyParts = kPartsOf<Element>;
  using Block = typename Prefetcher<Avx512, Element, kBlock>::Block;

 public:
  PairAttention(const Run& run, const Task& task)
      : run_(run),
        task_(task),
        cache_(run.arguments.cache),
        rows_(task.rows()),
        qk_steps_(ceil_div(cache_.qk_dim, kStep)),
        v_padded_(round_up(cache_.v_dim, kStep)),
        // The extra vector keeps a column from falling into a few cache sets.
        pitch_(std::max(kBlock, v_padded_) + kLanes),
        scale_(run.arguments.scale * cache_.k_scale[task.slice.kv_head] * kLoadDivisor<Element>),
        prefetcher_(
            run, task,
            rows_ + (ceil_div(rows_, kPanel) + 2) * (qk_steps_ + v_padded_ / kStep) * kBlock / kStep) {
    const size_t queries = TiledMatrix<kRowParts>::words_for(round_up(rows_, kPanel), qk_steps_ * kStep);
    const size_t weights = TiledMatrix<kRowParts>::words_for(kPanel, kBlock);
    const size_t keys = TiledMatrix<kKeyParts>::words_for(kBlock, qk_steps_ * kStep);
    const size_t values = TiledMatrix<kKeyParts>::words_for(v_padded_, kBlock);
    queries_ = {
        thread_scratch(queries + weights + keys + values + kPanel * pitch_ + rows_ * (v_padded_ + kLanes)),
        qk_steps_};
    weights_ = {queries_.data + queries, kBlock / kStep};
    keys_ = {weights_.data + weights, qk_steps_};
    values_ = {keys_.data + keys, kBlock / kStep};
    products_ = values_.data + values;
    sums_ = products_ + kPanel * pitch_;
    totals_ = sums_ + rows_ * v_padded_;
    std::fill_n(sums_, rows_ * (v_padded_ + kLanes), 0.0F);
    maxima_.fill(-kInfinity);
  }

  /// Returns false, having written nothing, if the scale or a logit is too large for float32 once it is in
  /// base 2.
  [[nodiscard]] bool attend(const Kernels& kernels) {
    if (std::isinf(scale_ * kLog2E)) return false;
    [[maybe_unused]] const Multiplier multiplier;
    load_queries();
    while (true) {
      const Block& block = prefetcher_.advance();
      if (block.count == 0) break;
      load_keys(block);
      load_values(block);
      for (int32_t row = 0; row < rows_; row += kPanel) attend_block(row, block);
    }
    if (std::count(maxima_.begin(), maxima_.begin() + rows_, kInfinity) > 0) return false;
    for (int32_t row = 0; row < rows_; ++row) {
      deinterleave(products_, sums_ + row * v_padded_, v_padded_);
      finish_row(kernels, run_, task_.item, row_of(run_, task_, row),
                 {products_, shift_for(maxima_[row]) * kLn2, sum_of(load(totals_ + row * kLanes)),
                  kLoadDivisor<Element>});
    }
    return true;
  }

 private:
  void load_queries() {
    for (int32_t index = 0; index < rows_; ++index) {
      const Row row = row_of(run_, task_, index);
      const auto* query =
          reinterpret_cast<const Query*>(row_address(run_.arguments.q, row.query.row, row.head));
      for (int32_t step = 0; step < qk_steps_; ++step) {
        queries_.store_row(index, step, Parts<kRowParts>::read(query, {}, step * kStep, cache_.qk_dim));
      }
      visible_[index / kPanel].include(row.query);
    }
  }

  void load_keys(const Block& block) {
    const TiledMatrix keys = keys_;
    const PagesView layout = cache_.k;
    const int32_t dim = cache_.qk_dim;
    for (int32_t first = 0; first < block.count; first += kTileSide) {
      for (int32_t step = 0; step < qk_steps_; ++step) {
        Ints tiles[kKeyParts][kTileSide];
#pragma GCC unroll 16
        for (int key = 0; key < kTileSide; ++key) {
          const auto parts = Parts<kKeyParts>::read(block.keys[first + key], layout, step * kStep, dim);
          for (int part = 0; part < kKeyParts; ++part) tiles[part][key] = parts.words[part];
        }
        for (int part = 0; part < kKeyParts; ++part) {
          transpose(tiles[part]);
#pragma GCC unroll 16
          for (int row = 0; row < kTileSide; ++row)
            keys.store(first / kTileSide, step, part, row, tiles[part][row]);
        }
        prefetcher_.tick();
      }
    }
  }

  void load_values(const Block& block) {
    const TiledMatrix values = values_;
    const PagesView layout = cache_.v;
    const int32_t dim = cache_.v_dim;
    const int32_t steps = v_padded_ / kStep;
    for (int32_t first = 0; first < block.count; first += kStep) {
      for (int32_t step = 0; step < steps; ++step) {
#pragma GCC unroll 16
        for (int32_t pair = 0; pair < kTileSide; ++pair) {
          const auto even = Parts<kKeyParts>::read(block.values[first + 2 * pair], layout, step * kStep, dim);
          const auto odd =
              Parts<kKeyParts>::read(block.values[first + 2 * pair + 1], layout, step * kStep, dim);
          for (int part = 0; part < kKeyParts; ++part) {
            const auto [low, high] = interleave(even.words[part], odd.words[part]);
            values.store(2 * step, first / kStep, part, pair, low);
            values.store(2 * step + 1, first / kStep, part, pair, high);
          }
          if (pair % 8 == 0) prefetcher_.tick();
        }
      }
    }
  }

  void attend_block(int32_t first_row, KeyBlock loaded) {
    const VisibleKeys& visible = visible_[first_row / kPanel];
    const KeyBlock seen = visible.within(loaded);
    if (seen.count <= 0) return;
    const int32_t skipped = (seen.first - loaded.first) / kStep;
    const int32_t first = loaded.first + skipped * kStep;
    const KeyBlock block{first, seen.first + seen.count - first};
    const int32_t columns = round_up(block.count, kStep);
    const int32_t rows = std::min(kPanel, rows_ - first_row);
    const auto tick = [&] { prefetcher_.tick(); };

    Multiplier::template multiply<2>({products_, pitch_, rows, columns, qk_steps_},
                                     queries_.from(first_row / kTileSide, 0), keys_.from(2 * skipped, 0),
                                     tick);
    const bool is_masked = block.count < columns || run_.arguments.softcap != 0 ||
                           needs_masking(run_.arguments, visible.common, block);
    if (is_masked) {
      for (int32_t row = 0; row < rows; ++row)
        scale_and_mask(products_ + row * pitch_, first_row + row, block, columns);
    }
    update_maxima(first_row, rows, columns, is_masked ? kLog2E : scale_ * kLog2E);
    online_softmax(first_row, rows, columns);
    Multiplier::template multiply<1>({products_, pitch_, rows, v_padded_, columns / kStep}, weights_,
                                     values_.from(0, skipped), tick);
    add_block_sums(first_row, rows);
  }

  /// Turns a row's dot products into logits, and hides the columns that have no key.
  void scale_and_mask(float* logits, int32_t row, KeyBlock block, int32_t columns) const {
    scale_and_cap(logits, columns, scale_, run_.arguments.softcap);
    apply_masks(run_.arguments, row_of(run_, task_, row), block, logits, 1);
    std::fill(logits + block.count, logits + columns, -kInfinity);
  }

  /// Puts a panel's logits into base 2, and finds each row's new maximum and the factor that rescales its
  /// sums.
  void update_maxima(int32_t first_row, int32_t rows, int32_t columns, float factor) {
    const int64_t pitch = pitch_;
    for (int32_t first = 0; first < rows; first += kLanes) {
      Ints maxima[kLanes];
      for (int32_t row = 0; row < kLanes; ++row) {
        Floats low = broadcast(-kInfinity);
        Floats high = low;
        float* logits = products_ + (first + row) * pitch;
        for (int32_t key = 0; first + row < rows && key < columns; key += kStep) {
          const Floats left = load(logits + key) * factor;
          const Floats right = load(logits + key + kLanes) * factor;
          store(logits + key, left);
          store(logits + key + kLanes, right);
          low = max(low, left);
          high = max(high, right);
        }
        maxima[row] = reinterpret_cast<Ints>(max(low, high));
      }
      transpose(maxima);
      const Floats old = load(&maxima_[first_row + first]);
      Floats maximum = old;
#pragma GCC unroll 16
      for (const Ints column : maxima) maximum = max(maximum, reinterpret_cast<Floats>(column));
      const Floats shift = maximum == -kInfinity ? Floats{} : maximum;
      store(&maxima_[first_row + first], maximum);
      store(&shifts_[first], shift);
      store(&rescales_[first], exp((old - shift) * kLn2));
    }
  }

  /// 2^x for x <= 0, to 9e-5 for one part and to 3e-6 for two. NaN stays NaN.
  static Floats exp2(Floats x) {
    constexpr std::array kCubic{7.7067733e-2F, 2.2764424e-1F, 6.9511696e-1F, 1.0F};
    constexpr std::array kQuartic{1.3426780e-2F, 5.2242321e-2F, 2.4128028e-1F, 6.9304484e-1F, 1.0F};
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Floats power = kRowParts == 1 ? polynomial(kCubic, fraction) : polynomial(kQuartic, fraction);
    // It is 0 below x = -92, which avoids slow subnormals.
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-92), _CMP_NLT_UQ), power, x);
  }

  void online_softmax(int32_t first_row, int32_t rows, int32_t columns) {
    const TiledMatrix weights = weights_;
    for (int32_t row = 0; row < rows; ++row) {
      const float* logits = products_ + row * pitch_;
      const Floats shift = broadcast(shifts_[row]);
      Floats total{};
      for (int32_t step = 0; step < columns / kStep; ++step, logits += kStep) {
        const Floats low = exp2(load(logits) - shift);
        const Floats high = exp2(load(logits + kLanes) - shift);
        weights.store_row(row, step, Parts<kRowParts>::of(low, high));
        total += low + high;
      }
      float* totals = totals_ + (first_row + row) * kLanes;
      store(totals, multiply_add(load(totals), broadcast(rescales_[row]), total));
      prefetcher_.tick();
    }
  }

  /// Each block is summed from zero and then added, so that a long row does not round its small terms away.
  void add_block_sums(int32_t first_row, int32_t rows) {
    const int64_t padded = v_padded_;
    for (int32_t row = 0; row < rows; ++row) {
      float* sums = sums_ + (first_row + row) * padded;
      const float* recent = products_ + row * pitch_;
      const Floats rescale = broadcast(rescales_[row]);
      for (int64_t channel = 0; channel < padded; channel += kLanes) {
        store(sums + channel, multiply_add(load(sums + channel), rescale, load(recent + channel)));
      }
    }
  }

  const Run& run_;
  const Task& task_;
  const CacheView& cache_;
  int32_t rows_;
  int32_t qk_steps_;
  int32_t v_padded_;
  int32_t pitch_;
  float scale_;  // Applied to the dot products, because scaled queries would not be exact in bfloat16.
  Prefetcher<Avx512, Element, kBlock> prefetcher_;
  TiledMatrix<kRowParts> queries_;  // rows x qk_dim
  TiledMatrix<kKeyParts> keys_;     // qk_dim x kBlock
  TiledMatrix<kRowParts> weights_;  // kPanel x kBlock
  TiledMatrix<kKeyParts> values_;   // kBlock x v_dim
  float* products_;                 // [kPanel, pitch]: a panel's logits, and then its sums over the block.
  float* sums_;                     // [rows, v_padded], in interleaved columns.
  float* totals_;                   // [rows, kLanes], to be summed.
  std::array<VisibleKeys, kMaxTileRows / kPanel> visible_;
  std::array<float, kMaxTileRows> maxima_;  // In base 2.
  std::array<float, kPanel> shifts_;
  std::array<float, kPanel> rescales_;
};

}  // namespace
}  // namespace cascadekv::cpu
