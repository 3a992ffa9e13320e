// Attention for a few rows, where memory is the limit. Channels lie across the lanes, and K and V go
// straight from the cache to registers.
//
// A core reads memory twice as fast in a few long runs as it does by software prefetch alone. So a block of
// keys is cut into four runs, which are read side by side in address order: first all of K, then all of V.
// A step takes the next key of each run, and visits every head that is stored with it.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element>
class StreamingAttention : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

  static constexpr int32_t kRuns = 4;
  static constexpr int32_t kBlock = 64;
  static constexpr int32_t kPrefetchBytes = 2048;  // How far ahead in each run.

  /// The channels of one step and one head, and those to prefetch while they are used.
  template <typename Stored>
  struct Step {
    std::array<const Stored*, kRuns> now;
    std::array<const Element*, kRuns> later;

    [[nodiscard]] Floats read(int run, int64_t channel) const { return load(now[run] + channel); }
    void prefetch(int first_run, int runs, int64_t channel) const {
      if (channel * sizeof(Element) % kCacheLine != 0) return;
      for (int run = first_run; run < first_run + runs; ++run) Math::prefetch(later[run] + channel, 1);
    }
  };

 public:
  /// For KV heads [first_head, first_head + heads).
  StreamingAttention(const Run& run, const WorkItem& item, int32_t first_head, int32_t heads)
      : run_(run),
        item_(item),
        cache_(run.arguments.cache),
        first_head_(first_head),
        heads_(heads),
        rows_(item.queries * run.schedule.slicing.group),
        states_(heads * rows_),
        padded_(round_up(cache_.dim, kLanes)),
        lead_(
            std::min(kBlock, kRuns * ceil_div<int32_t>(kPrefetchBytes, heads * padded_ * sizeof(Element)))) {
    const int64_t tile = states_ * padded_;
    queries_ = thread_scratch(3 * tile + kRuns * padded_ + int64_t{states_} * (kBlock + 2));
    sums_ = queries_ + tile;
    block_sums_ = sums_ + tile;
    widened_ = block_sums_ + tile;
    weights_ = widened_ + kRuns * padded_;
    peaks_ = weights_ + int64_t{states_} * kBlock;
    totals_ = peaks_ + states_;
    std::fill_n(sums_, 2 * tile, 0.0F);
    std::fill_n(peaks_, states_, -kInfinity);
    std::fill_n(totals_, states_, 0.0F);
  }

  void attend(const Kernels& kernels) {
    for (int32_t state = 0; state < states_; ++state) {
      Math::template load_query<Element>(queries_ + state * padded_, run_.arguments, row_at(state), padded_);
    }
    queue_.fill(static_cast<const Element*>(cache_.k.data));
    locate(block_at(item_.key_begin), queue_.data());
    for (int32_t first = item_.key_begin; first < item_.key_end; first += kBlock) {
      const KeyBlock block = block_at(first);
      const int32_t places = round_up(block.count, kRuns);
      const auto next = std::span(queue_).subspan(2 * places, 2 * kBlock);
      if (first + block.count < item_.key_end) locate(block_at(first + kBlock), next.data());
      walk(cache_.k, queue_.data(), places, [&](auto rows, int32_t state, int32_t place, const auto& keys) {
        score<rows>(state, place, keys);
      });
      for (int32_t state = 0; state < states_; ++state) weigh(state, block);
      walk(cache_.v, &queue_[places], places,
           [&](auto rows, int32_t state, int32_t place, const auto& values) {
             add_values<rows>(state, place, values);
           });
      std::copy(next.begin(), next.end(), queue_.begin());
    }
    for (int32_t state = 0; state < states_; ++state) {
      fold_sums(state, broadcast(1));
      finish_row(kernels, run_, item_, row_at(state),
                 {sums_ + state * padded_, shift_for(peaks_[state]) * kLog2E, totals_[state],
                  kLoadDivisor<Element>});
    }
  }

 private:
  [[nodiscard]] Row row_at(int32_t state) const {
    // So few rows are never cut, so a slice is a KV head.
    return row_of(run_, {item_, run_.schedule.slicing[first_head_ + state / rows_]}, state % rows_);
  }

  [[nodiscard]] KeyBlock block_at(int32_t first) const {
    return {first, std::min(kBlock, item_.key_end - first)};
  }

  /// Which key of a block is read in the given place. Up to three places get a key past the block's end.
  static int32_t key_in(uint32_t place, KeyBlock block) {
    return place / kRuns + place % kRuns * ceil_div(block.count, kRuns);
  }

  /// Lists a block's keys in reading order, then its values. Spare places repeat the last, at no weight.
  void locate(KeyBlock block, const Element** queue) const {
    std::array<int64_t, kBlock> k;
    std::array<int64_t, kBlock> v;
    locate_keys(run_, item_, block, k.data(), v.data());
    const auto* keys = static_cast<const Element*>(cache_.k.data) + first_head_ * cache_.k.head_stride;
    const auto* values = static_cast<const Element*>(cache_.v.data) + first_head_ * cache_.v.head_stride;
    const int32_t places = round_up(block.count, kRuns);
    for (int32_t place = 0; place < places; ++place) {
      const int32_t key = std::min(key_in(place, block), block.count - 1);
      queue[place] = keys + k[key];
      queue[places + place] = values + v[key];
    }
  }

  /// Calls action(rows, first state, first place, step) for every step and group of rows.
  template <typename Action>
  void walk(const PagesView& pages, const Element* const* queue, int32_t places, Action action) {
    const bool is_direct = pages.quad_stride == 4 && cache_.dim == padded_;
    for (int32_t place = 0; place < places; place += kRuns) {
      for (int32_t head = 0; head < heads_; ++head) {
        const auto visit = [&](const auto& step) {
          in_row_groups([&](int32_t row, auto rows) { action(rows, head * rows_ + row, place, step); });
        };
        Step<Element> step;
        for (int run = 0; run < kRuns; ++run) {
          step.now[run] = queue[place + run] + head * pages.head_stride;
          step.later[run] = queue[place + run + lead_] + head * pages.head_stride;
        }
        is_direct ? visit(step) : visit(widen(step, pages));
      }
    }
  }

  Step<float> widen(const Step<Element>& step, const PagesView& pages) {
    Step<float> widened{{}, step.later};
    for (int run = 0; run < kRuns; ++run) {
      Math::widen(widened_ + run * padded_, step.now[run], pages, cache_.dim);
      widened.now[run] = widened_ + run * padded_;
    }
    return widened;
  }

  /// Calls action(row, count) over the rows of a head, with `count` a constant of at most 4.
  template <typename Action>
  void in_row_groups(Action action) const {
    int32_t row = 0;
    for (; row + 4 <= rows_; row += 4) action(row, std::integral_constant<int, 4>{});
    if (rows_ - row == 3) action(row, std::integral_constant<int, 3>{});
    if (rows_ - row == 2) action(row, std::integral_constant<int, 2>{});
    if (rows_ - row == 1) action(row, std::integral_constant<int, 1>{});
  }

  // The two inner loops stay out of line, where their pointers get registers.

  template <int kRows, typename Stored>
  [[gnu::noinline]] void score(int32_t state, int32_t place, const Step<Stored>& keys) {
    // A row needs a register for its query and one for each key's sum.
    constexpr int kKeys = kRows * (kRuns + 1) < Isa::kRegisters ? kRuns : kRuns / 2;
    const int64_t padded = padded_;
    const float* queries = queries_ + state * padded;
    float* scores = weights_ + state * kBlock + place;
    for (int first = 0; first < kRuns; first += kKeys) {
      Floats sums[kRows * kKeys]{};
      for (int64_t channel = 0; channel < padded; channel += kLanes) {
        keys.prefetch(first, kKeys, channel);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const Floats query = load(queries + row * padded + channel);
#pragma GCC unroll 4
          for (int key = 0; key < kKeys; ++key) {
            Floats& sum = sums[row * kKeys + key];
            sum = multiply_add(query, keys.read(first + key, channel), sum);
          }
        }
      }
      float dots[kRows * kKeys];
#pragma GCC unroll 4
      for (int index = 0; index < kRows * kKeys; index += 4) {
        Math::store_sums(dots + index, sums[index], sums[index + 1], sums[index + 2], sums[index + 3]);
      }
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(scores + row * kBlock + first, dots + row * kKeys, kKeys * sizeof(float));
      }
    }
  }

  template <int kRows, typename Stored>
  [[gnu::noinline]] void add_values(int32_t state, int32_t place, const Step<Stored>& step) {
    const Step<Stored> values = step;  // A copy, which the stores below cannot alias.
    const int64_t padded = padded_;
    float* sums = block_sums_ + state * padded;
    Floats weights[kRows][kRuns];
    for (int row = 0; row < kRows; ++row) {
      for (int run = 0; run < kRuns; ++run) {
        weights[row][run] = broadcast(weights_[(state + row) * kBlock + place + run]);
      }
    }
    for (int64_t channel = 0; channel < padded; channel += kLanes) {
      values.prefetch(0, kRuns, channel);
      Floats loaded[kRuns];
      for (int run = 0; run < kRuns; ++run) loaded[run] = values.read(run, channel);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        Floats sum = load(sums + row * padded + channel);
        for (int run = 0; run < kRuns; ++run) sum = multiply_add(weights[row][run], loaded[run], sum);
        store(sums + row * padded + channel, sum);
      }
    }
  }

  /// Turns one row's scores into weights, and moves its running state to the new peak.
  void weigh(int32_t state, KeyBlock block) {
    float* scores = weights_ + state * kBlock;
    const int32_t index = state % rows_ / run_.schedule.slicing.group;
    if (block.count < kBlock ||
        needs_edit(run_.arguments, run_.schedule.queries[item_.first_query + index], block)) {
      edit(scores, row_at(state), block);
    }
    Floats peaks = broadcast(peaks_[state]);
    for (int32_t place = 0; place < kBlock; place += kLanes) peaks = Math::max(peaks, load(scores + place));
    const float peak = Math::max_of(peaks);
    const float shift = shift_for(peak);
    Floats total{};
    for (int32_t place = 0; place < kBlock; place += kLanes) {
      const Floats weights = Math::exp(load(scores + place) - shift);
      store(scores + place, weights);
      total += weights;
    }
    const Floats decay = Math::exp(broadcast(peaks_[state] - shift));
    fold_sums(state, decay);
    totals_[state] = totals_[state] * decay[0] + Math::sum_of(total);
    peaks_[state] = peak;
  }

  /// Applies edit_scores, which wants the keys in their own order, and hides the places that have none.
  void edit(float* scores, const Row& row, KeyBlock block) const {
    const int32_t places = round_up(block.count, kRuns);
    std::array<float, kBlock> by_key;
    for (int32_t place = 0; place < places; ++place) by_key[key_in(place, block)] = scores[place];
    edit_scores(run_.arguments, row, block, by_key.data(), 1);
    std::fill(by_key.begin() + block.count, by_key.begin() + places, -kInfinity);
    for (int32_t place = 0; place < places; ++place) scores[place] = by_key[key_in(place, block)];
    std::fill(scores + places, scores + kBlock, -kInfinity);
  }

  /// Each block is summed apart, so that a long row does not lose its small terms.
  void fold_sums(int32_t state, Floats decay) {
    float* sums = sums_ + state * padded_;
    float* recent = block_sums_ + state * padded_;
    for (int64_t channel = 0, padded = padded_; channel < padded; channel += kLanes) {
      store(sums + channel, (load(sums + channel) + load(recent + channel)) * decay);
      store(recent + channel, Floats{});
    }
  }

  const Run& run_;
  const WorkItem& item_;
  const CacheView& cache_;
  int32_t first_head_;
  int32_t heads_;
  int32_t rows_;    // For each head.
  int32_t states_;  // heads x rows
  int64_t padded_;
  int32_t lead_;       // How many places the prefetch is ahead.
  float* queries_;     // [states, padded]
  float* sums_;        // [states, padded]
  float* block_sums_;  // [states, padded]
  float* widened_;     // [kRuns, padded], for channels that cannot be loaded where they are.
  float* weights_;     // [states, kBlock], by place.
  float* peaks_;       // [states]
  float* totals_;      // [states]
  // This block's keys and values, then the next block's. What lies beyond is only ever prefetched.
  std::array<const Element*, 4 * kBlock> queue_;
};

}  // namespace cascadekv::cpu
