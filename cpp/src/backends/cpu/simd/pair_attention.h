// Attention for many 16-bit rows, with both products in pairs of bfloat16. A block of K and V is put into
// tiles once, and each panel of rows then scores it, weighs it and sums it. Keys lie across the lanes of the
// softmax.
#pragma once

#include "backends/cpu/simd/lookahead.h"
#include "backends/cpu/simd/pair_operands.h"

namespace cascadekv::cpu {
namespace {

/// A thread holds a Multiplier for as long as it multiplies.
template <typename Multiplier, typename Query, typename Element>
class PairAttention : VectorMath<Avx512> {
  static constexpr int32_t kPanel = 2 * kTileSide;
  static constexpr int32_t kBlock = 256;
  /// The weights are as precise as the queries.
  static constexpr int kRowParts = kPartsOf<Query>;
  static constexpr int kKeyParts = kPartsOf<Element>;
  using Block = typename Lookahead<Avx512, Element, kBlock>::Block;

 public:
  PairAttention(const Run& run, const Task& task)
      : run_(run),
        task_(task),
        cache_(run.arguments.cache),
        rows_(task.rows()),
        padded_(round_up(cache_.qk_dim, kStep)),
        steps_(padded_ / kStep),
        // The extra vector keeps a column from falling into a few cache sets.
        pitch_(std::max(kBlock, padded_) + kLanes),
        scale_(run.arguments.scale * cache_.k_scale[task.slice.kv_head] * kLoadDivisor<Element>),
        lookahead_(run, task, rows_ + (2 * ceil_div(rows_, kPanel) + 4) * steps_ * kBlock / kStep) {
    const size_t queries = TiledMatrix<kRowParts>::words_for(round_up(rows_, kPanel), padded_);
    const size_t weights = TiledMatrix<kRowParts>::words_for(kPanel, kBlock);
    const size_t keys = TiledMatrix<kKeyParts>::words_for(kBlock, padded_);
    queries_ = {thread_scratch(queries + weights + 2 * keys + kPanel * pitch_ + rows_ * (padded_ + kLanes)),
                steps_};
    weights_ = {queries_.data + queries, kBlock / kStep};
    keys_ = {weights_.data + weights, steps_};
    values_ = {keys_.data + keys, kBlock / kStep};
    products_ = values_.data + keys;
    sums_ = products_ + kPanel * pitch_;
    totals_ = sums_ + rows_ * padded_;
    std::fill_n(sums_, rows_ * (padded_ + kLanes), 0.0F);
    peaks_.fill(-kInfinity);
  }

  void attend(const Kernels& kernels) {
    [[maybe_unused]] const Multiplier multiplier;
    load_queries();
    while (true) {
      const Block& block = lookahead_.advance();
      if (block.count == 0) break;
      load_keys(block);
      load_values(block);
      for (int32_t row = 0; row < rows_; row += kPanel) attend_block(row, block);
    }
    for (int32_t row = 0; row < rows_; ++row) {
      deinterleave(products_, sums_ + row * padded_, padded_);
      finish_row(
          kernels, run_, task_.item, row_of(run_, task_, row),
          {products_, shift_for(peaks_[row]), sum_of(load(totals_ + row * kLanes)), kLoadDivisor<Element>});
    }
  }

 private:
  void load_queries() {
    for (int32_t index = 0; index < rows_; ++index) {
      const Row row = row_of(run_, task_, index);
      const auto* query =
          reinterpret_cast<const Query*>(row_address(run_.arguments.q, row.query.row, row.head));
      for (int32_t step = 0; step < steps_; ++step) {
        queries_.store_row(index, step, Parts<kRowParts>::read(query, {}, step * kStep, cache_.qk_dim));
      }
      sights_[index / kPanel].include(row.query);
    }
  }

  void load_keys(const Block& block) {
    const TiledMatrix keys = keys_;
    const PagesView layout = cache_.k;
    const int32_t dim = cache_.qk_dim;
    for (int32_t first = 0; first < block.count; first += kTileSide) {
      for (int32_t step = 0; step < steps_; ++step) {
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
        lookahead_.tick();
      }
    }
  }

  void load_values(const Block& block) {
    const TiledMatrix values = values_;
    const PagesView layout = cache_.v;
    const int32_t dim = cache_.qk_dim;
    for (int32_t first = 0; first < block.count; first += kStep) {
      for (int32_t step = 0; step < steps_; ++step) {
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
          if (pair % 8 == 0) lookahead_.tick();
        }
      }
    }
  }

  void attend_block(int32_t first_row, KeyBlock loaded) {
    const Sight& sight = sights_[first_row / kPanel];
    const KeyBlock seen = sight.seen_in(loaded);
    if (seen.count <= 0) return;
    const int32_t skipped = (seen.first - loaded.first) / kStep;
    const int32_t first = loaded.first + skipped * kStep;
    const KeyBlock block{first, seen.first + seen.count - first};
    const int32_t columns = round_up(block.count, kStep);
    const int32_t rows = std::min(kPanel, rows_ - first_row);
    const auto tick = [&] { lookahead_.tick(); };

    Multiplier::template multiply<2>({products_, pitch_, rows, columns, steps_},
                                     queries_.from(first_row / kTileSide, 0), keys_.from(2 * skipped, 0),
                                     tick);
    const bool is_edited = block.count < columns || run_.arguments.softcap != 0 ||
                           needs_edit(run_.arguments, sight.common, block);
    if (is_edited) {
      for (int32_t row = 0; row < rows; ++row)
        edit(products_ + row * pitch_, first_row + row, block, columns);
    }
    move_peaks(first_row, rows, columns, is_edited ? kLog2E : scale_ * kLog2E);
    weigh(first_row, rows, columns);
    Multiplier::template multiply<1>({products_, pitch_, rows, padded_, columns / kStep}, weights_,
                                     values_.from(0, skipped), tick);
    fold_sums(first_row, rows);
  }

  /// Turns a row's products into finished scores, and hides the columns that have no key.
  void edit(float* scores, int32_t row, KeyBlock block, int32_t columns) const {
    for (int32_t key = 0; key < columns; key += kLanes) store(scores + key, load(scores + key) * scale_);
    cap_scores(scores, columns, run_.arguments.softcap);
    edit_scores(run_.arguments, row_of(run_, task_, row), block, scores, 1);
    std::fill(scores + block.count, scores + columns, -kInfinity);
  }

  /// Puts a panel's scores into base 2, and finds each row's new peak and the decay of its old state.
  void move_peaks(int32_t first_row, int32_t rows, int32_t columns, float factor) {
    const int64_t pitch = pitch_;
    for (int32_t first = 0; first < rows; first += kLanes) {
      Ints peaks[kLanes];
      for (int32_t row = 0; row < kLanes; ++row) {
        Floats low = broadcast(-kInfinity);
        Floats high = low;
        float* scores = products_ + (first + row) * pitch;
        for (int32_t key = 0; first + row < rows && key < columns; key += kStep) {
          const Floats left = load(scores + key) * factor;
          const Floats right = load(scores + key + kLanes) * factor;
          store(scores + key, left);
          store(scores + key + kLanes, right);
          low = max(low, left);
          high = max(high, right);
        }
        peaks[row] = reinterpret_cast<Ints>(max(low, high));
      }
      transpose(peaks);
      const Floats old = load(&peaks_[first_row + first]);
      Floats peak = old;
#pragma GCC unroll 16
      for (const Ints column : peaks) peak = max(peak, reinterpret_cast<Floats>(column));
      const Floats shift = peak == -kInfinity ? Floats{} : peak;
      store(&peaks_[first_row + first], peak);
      store(&shifts_[first], shift);
      store(&decays_[first], exp((old - shift) * kLn2));
    }
  }

  /// 2^x for x <= 0, to 9e-5 for one part and to 3e-6 for two. NaN stays NaN.
  static Floats exp2(Floats x) {
    constexpr std::array kCubic{7.7067733e-2F, 2.2764424e-1F, 6.9511696e-1F, 1.0F};
    constexpr std::array kQuartic{1.3426780e-2F, 5.2242321e-2F, 2.4128028e-1F, 6.9304484e-1F, 1.0F};
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Floats power = kRowParts == 1 ? polynomial(kCubic, fraction) : polynomial(kQuartic, fraction);
    // Zero well before subnormals, which are slow.
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-92), _CMP_NLT_UQ), power, x);
  }

  void weigh(int32_t first_row, int32_t rows, int32_t columns) {
    const TiledMatrix weights = weights_;
    for (int32_t row = 0; row < rows; ++row) {
      const float* scores = products_ + row * pitch_;
      const Floats shift = broadcast(shifts_[row]);
      Floats total{};
      for (int32_t step = 0; step < columns / kStep; ++step, scores += kStep) {
        const Floats low = exp2(load(scores) - shift);
        const Floats high = exp2(load(scores + kLanes) - shift);
        weights.store_row(row, step, Parts<kRowParts>::of(low, high));
        total += low + high;
      }
      float* totals = totals_ + (first_row + row) * kLanes;
      store(totals, multiply_add(load(totals), broadcast(decays_[row]), total));
      lookahead_.tick();
    }
  }

  /// Each block is summed apart, so that a long row does not lose its small terms.
  void fold_sums(int32_t first_row, int32_t rows) {
    const int64_t padded = padded_;
    for (int32_t row = 0; row < rows; ++row) {
      float* sums = sums_ + (first_row + row) * padded;
      const float* recent = products_ + row * pitch_;
      const Floats decay = broadcast(decays_[row]);
      for (int64_t channel = 0; channel < padded; channel += kLanes) {
        store(sums + channel, multiply_add(load(sums + channel), decay, load(recent + channel)));
      }
    }
  }

  const Run& run_;
  const Task& task_;
  const CacheView& cache_;
  int32_t rows_;
  int32_t padded_;
  int32_t steps_;  // In `padded_` channels.
  int32_t pitch_;
  float scale_;  // Scaled queries would no longer be exact, so the products are scaled.
  Lookahead<Avx512, Element, kBlock> lookahead_;
  TiledMatrix<kRowParts> queries_;  // rows x padded
  TiledMatrix<kKeyParts> keys_;     // padded x kBlock
  TiledMatrix<kRowParts> weights_;  // kPanel x kBlock
  TiledMatrix<kKeyParts> values_;   // kBlock x padded
  float* products_;                 // [kPanel, pitch]: a panel's scores, and then its sums over the block.
  float* sums_;                     // [rows, padded], in interleaved columns.
  float* totals_;                   // [rows, kLanes], to be summed.
  std::array<Sight, kMaxTileRows / kPanel> sights_;
  std::array<float, kMaxTileRows> peaks_;  // In base 2.
  std::array<float, kPanel> shifts_;
  std::array<float, kPanel> decays_;
};

}  // namespace
}  // namespace cascadekv::cpu
