// Attention for a few rows, where memory is the limit. Channels lie across the lanes, and K and V go
// straight from the cache to registers. All heads take each block of keys in turn, so whole pages stream.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element>
class StreamingAttention : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

  static constexpr int32_t kBlock = 32;
  static constexpr int kAccumulators = 8;  // Enough independent sums to hide the latency of a multiply-add.

  /// One head's keys or values in a block, and those to prefetch while they are used.
  template <typename Stored>
  struct Vectors {
    std::array<const Stored*, kBlock> now;
    std::array<const Element*, kBlock> next;
  };

  struct Located {
    KeyBlock block;
    std::array<int64_t, kBlock> k;
    std::array<int64_t, kBlock> v;
  };

 public:
  StreamingAttention(const Run& run, const WorkItem& item)
      : run_(run),
        item_(item),
        cache_(run.arguments.cache),
        slices_(run.schedule.slicing.count),
        rows_(item.queries * run.schedule.slicing.group),
        padded_(round_up(cache_.dim, kLanes)) {
    const size_t states = static_cast<size_t>(slices_) * rows_;
    queries_ = thread_scratch((2 * states + kBlock) * padded_ + 2 * states);
    sums_ = queries_ + states * padded_;
    widened_ = sums_ + states * padded_;
    peaks_ = widened_ + kBlock * padded_;
    totals_ = peaks_ + states;
    std::fill_n(sums_, states * padded_, 0.0F);
    std::fill_n(peaks_, states, -kInfinity);
    std::fill_n(totals_, states, 0.0F);
  }

  void attend(const Kernels& kernels) {
    const int32_t states = slices_ * rows_;
    for (int32_t state = 0; state < states; ++state) {
      Math::load_query(queries_ + state * padded_, run_.arguments, row_at(state), padded_);
    }
    const bool is_direct = cache_.has_contiguous_channels() && cache_.dim == padded_;
    Located here = locate(item_.key_begin);
    for (int32_t first = item_.key_begin; first < item_.key_end; first += kBlock) {
      const Located ahead = first + kBlock < item_.key_end ? locate(first + kBlock) : here;
      for (int32_t head = 0; head < slices_; ++head) {
        const Located& next = head + 1 < slices_ ? here : ahead;
        if (is_direct) {
          attend_block<Element>(head, here, next);
        } else {
          attend_block<float>(head, here, next, true);
        }
      }
      here = ahead;
    }
    for (int32_t state = 0; state < states; ++state) {
      finish_row(kernels, run_, item_, row_at(state),
                 {sums_ + state * padded_, shift_for(peaks_[state]) * kLog2E, totals_[state]});
    }
  }

 private:
  [[nodiscard]] Row row_at(int32_t state) const {
    return row_of(run_, {item_, run_.schedule.slicing[state / rows_]}, state % rows_);
  }

  /// A short block repeats its last key, so that reading whole groups of keys is safe.
  [[nodiscard]] Located locate(int32_t first) const {
    Located located;
    located.block = {first, std::min(kBlock, item_.key_end - first)};
    locate_keys(run_, item_, located.block, located.k.data(), located.v.data());
    for (int32_t key = located.block.count; key < kBlock; ++key) {
      located.k[key] = located.k[key - 1];
      located.v[key] = located.v[key - 1];
    }
    return located;
  }

  template <typename Stored>
  Vectors<Stored> vectors(const PagesView& pages, int32_t head, const std::array<int64_t, kBlock>& now,
                          const std::array<int64_t, kBlock>& next, bool widens) {
    const Element* base = static_cast<const Element*>(pages.data) + head * pages.head_stride;
    const Element* next_base =
        static_cast<const Element*>(pages.data) + (head + 1) % slices_ * pages.head_stride;
    Vectors<Stored> result;
    for (int32_t key = 0; key < kBlock; ++key) {
      result.next[key] = next_base + next[key];
      if (widens) Math::widen(widened_ + key * padded_, base + now[key], pages, cache_.dim);
      result.now[key] = static_cast<const Stored*>(widens ? static_cast<const void*>(widened_ + key * padded_)
                                                          : base + now[key]);
    }
    return result;
  }

  /// Calls action(row, count) over the rows of a head, with `count` a constant of 4, 2 or 1.
  template <typename Action>
  void in_row_groups(Action action) const {
    int32_t row = 0;
    for (; row + 4 <= rows_; row += 4) action(row, std::integral_constant<int, 4>{});
    if (row + 2 <= rows_) action(std::exchange(row, row + 2), std::integral_constant<int, 2>{});
    if (row < rows_) action(row, std::integral_constant<int, 1>{});
  }

  template <typename Stored>
  void attend_block(int32_t head, const Located& here, const Located& next, bool widens = false) {
    const int32_t first_state = head * rows_;
    const int32_t count = here.block.count;
    const auto keys = vectors<Stored>(cache_.k, head, here.k, next.k, widens);
    in_row_groups([&](int32_t row, auto rows) { score<rows>(first_state, row, keys, count); });
    for (int32_t row = 0; row < rows_; ++row) weigh(first_state, row, here.block);
    const auto values = vectors<Stored>(cache_.v, head, here.v, next.v, widens);
    in_row_groups([&](int32_t row, auto rows) {
      constexpr int kWide = kAccumulators / rows;
      int32_t channel = 0;
      for (; channel + kWide * kLanes <= padded_; channel += kWide * kLanes) {
        add_values<rows, kWide>(first_state, row, channel, values, count);
      }
      for (; channel < padded_; channel += kLanes)
        add_values<rows, 1>(first_state, row, channel, values, count);
    });
  }

  template <int kRows, typename Stored>
  void score(int32_t first_state, int32_t first_row, const Vectors<Stored>& keys, int32_t count) {
    constexpr int kKeys = kAccumulators / kRows;
    const int32_t padded = padded_;
    const float* queries = queries_ + (first_state + first_row) * padded;
    for (int32_t first = 0; first < count; first += kKeys) {
      if (first_row == 0) {
        for (int key = 0; key < kKeys; ++key)
          Math::prefetch(keys.next[first + key], padded * sizeof(Element));
      }
      Floats products[kAccumulators]{};
      for (int32_t channel = 0; channel < padded; channel += kLanes) {
#pragma GCC unroll 8
        for (int key = 0; key < kKeys; ++key) {
          const Floats k = load(keys.now[first + key] + channel);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            Floats& product = products[row * kKeys + key];
            product = multiply_add(load(queries + row * padded + channel), k, product);
          }
        }
      }
      float dots[kAccumulators];
      Math::store_sums(dots, products[0], products[1], products[2], products[3]);
      Math::store_sums(dots + 4, products[4], products[5], products[6], products[7]);
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(&weights_[first_row + row][first], dots + row * kKeys, kKeys * sizeof(float));
      }
    }
  }

  /// Turns one row's scores into weights, and moves its running state to the new peak.
  void weigh(int32_t first_state, int32_t row, KeyBlock block) {
    const int32_t state = first_state + row;
    float* scores = weights_[row];
    const TileQuery& query = run_.schedule.queries[item_.first_query + row / run_.schedule.slicing.group];
    if (needs_edit(run_.arguments, query, block))
      edit_scores(run_.arguments, row_at(state), block, scores, 1);
    std::fill(scores + block.count, scores + kBlock, -kInfinity);

    Floats peaks = broadcast(peaks_[state]);
    for (int32_t key = 0; key < kBlock; key += kLanes) peaks = Math::max(peaks, load(scores + key));
    const float peak = Math::max_of(peaks);
    const float shift = shift_for(peak);
    Floats total{};
    for (int32_t key = 0; key < kBlock; key += kLanes) {
      const Floats weights = Math::exp(load(scores + key) - shift);
      store(scores + key, weights);
      total += weights;
    }
    decays_[row] = peak == peaks_[state] ? 1.0F : Math::exp(broadcast(peaks_[state] - shift))[0];
    totals_[state] = totals_[state] * decays_[row] + Math::sum_of(total);
    peaks_[state] = peak;
  }

  template <int kRows, int kVectors, typename Stored>
  void add_values(int32_t first_state, int32_t first_row, int32_t channel, const Vectors<Stored>& values,
                  int32_t count) {
    const bool prefetches = first_row == 0 && channel * sizeof(Element) % 64 == 0;
    Floats sums[kRows][kVectors]{};
    for (int32_t key = 0; key < count; ++key) {
      if (prefetches) Math::prefetch(values.next[key] + channel, kVectors * kLanes * sizeof(Element));
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats v = load(values.now[key] + channel + vector * kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums[row][vector] = multiply_add(broadcast(weights_[first_row + row][key]), v, sums[row][vector]);
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      float* running = sums_ + (first_state + first_row + row) * padded_ + channel;
      const Floats decay = broadcast(decays_[first_row + row]);
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        store(running + vector * kLanes,
              multiply_add(load(running + vector * kLanes), decay, sums[row][vector]));
      }
    }
  }

  const Run& run_;
  const WorkItem& item_;
  const CacheView& cache_;
  int32_t slices_;  // So few rows are never cut, so a slice is a KV head.
  int32_t rows_;    // For each head.
  int32_t padded_;
  float* queries_;  // [slices, rows, padded]
  float* sums_;     // [slices, rows, padded]
  float* peaks_;    // [slices, rows]
  float* totals_;   // [slices, rows]
  float* widened_;  // [kBlock, padded], for channels that cannot be loaded where they are.
  alignas(64) float weights_[kMaxStreamingRows][kBlock]{};
  float decays_[kMaxStreamingRows]{};
};

}  // namespace cascadekv::cpu
