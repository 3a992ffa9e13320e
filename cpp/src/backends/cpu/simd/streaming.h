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
  static constexpr int32_t kGroup = 4;  // Rows that share each load.
  static constexpr int32_t kBlock = 64;
  static constexpr int32_t kPrefetchBytes = 2048;  // How far ahead in each run.

  /// Channels are taken two vectors at a time, and then one if it is left over.
  template <int kVectors>
  using Width = std::integral_constant<int, kVectors>;

  /// The channels of one step and one head, and those to prefetch while they are used.
  struct Step {
    std::array<const Element*, kRuns> now;
    std::array<const Element*, kRuns> later;

    template <int kWidth>
    [[nodiscard, gnu::always_inline]] std::array<Floats, kWidth> read(int run, int64_t channel) const {
      constexpr size_t kBytes = sizeof(Element) * kLanes * kWidth;
      if (kBytes >= kCacheLine || channel * sizeof(Element) % kCacheLine == 0) {
        Math::prefetch(later[run] + channel, kBytes);
      }
      return Math::template load_some<kWidth>(now[run] + channel);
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
        padded_(round_up(cache_.qk_dim, kLanes)),
        lead_(
            std::min(kBlock, kRuns * ceil_div<int32_t>(kPrefetchBytes, heads * padded_ * sizeof(Element)))) {
    const int64_t tile = states_ * padded_;
    queries_ = thread_scratch(3 * tile + kRuns * padded_ + int64_t{states_} * (kBlock + 2));
    sums_ = queries_ + tile;
    block_sums_ = sums_ + tile;
    spare_ = block_sums_ + tile;
    weights_ = spare_ + kRuns * padded_;
    peaks_ = weights_ + int64_t{states_} * kBlock;
    totals_ = peaks_ + states_;
    std::fill_n(sums_, 2 * tile, 0.0F);
    std::fill_n(peaks_, states_, -kInfinity);
    std::fill_n(totals_, states_, 0.0F);
  }

  void attend(const Kernels& kernels) {
    for (int32_t state = 0; state < states_; ++state) {
      Math::template load_query<Element>(spare_, run_.arguments, row_at(state), padded_);
      for_each_channel(state, [&](int64_t channel, int64_t index) { queries_[index] = spare_[channel]; });
    }
    std::memset(spare_, 0, kRuns * padded_ * sizeof(float));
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
      for_each_channel(state, [&](int64_t channel, int64_t index) { spare_[channel] = sums_[index]; });
      finish_row(kernels, run_, item_, row_at(state),
                 {spare_, shift_for(peaks_[state]) * kLog2E, totals_[state], kLoadDivisor<Element>});
    }
  }

 private:
  [[nodiscard]] Row row_at(int32_t state) const {
    // So few rows are never cut, so a slice is a KV head.
    return row_of(run_, {item_, run_.schedule.slicing[first_head_ + state / rows_]}, state % rows_);
  }

  /// Where a state's vectors are in a tile. Those of a group of rows take turns, so one pointer serves them
  /// all.
  struct Strided {
    int64_t first;
    int64_t stride;
  };

  [[nodiscard]] Strided vectors_of(int32_t state) const {
    const int32_t row = state % rows_;
    const int32_t in_group = row % kGroup;
    return {(state - in_group) * padded_ + in_group * kLanes,
            std::min(kGroup, rows_ - row + in_group) * kLanes};
  }

  /// Calls visit(channel, index) with where each channel of a state is in a tile, in load_some's order.
  template <typename Visit>
  void for_each_channel(int32_t state, Visit visit) const {
    const Strided vectors = vectors_of(state);
    int64_t index = vectors.first;
    across(padded_, [&]<int kWidth>(int64_t channel, Width<kWidth>) {
      constexpr bool kAlternates = kWidth == 2 && std::is_same_v<Element, BFloat16>;
      for (int half = 0; half < kWidth; ++half, index += vectors.stride) {
        for (int lane = 0; lane < kLanes; ++lane) {
          visit(channel + (kAlternates ? 2 * lane + half : half * kLanes + lane), index + lane);
        }
      }
    });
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
    const bool is_direct = pages.quad_stride == 4 && cache_.qk_dim == padded_;
    for (int32_t place = 0; place < places; place += kRuns) {
      for (int32_t head = 0; head < heads_; ++head) {
        Step step;
        for (int run = 0; run < kRuns; ++run) {
          step.now[run] = queue[place + run] + head * pages.head_stride;
          step.later[run] = queue[place + run + lead_] + head * pages.head_stride;
        }
        if (!is_direct) gather(step, pages);
        in_row_groups([&](int32_t row, auto rows) { action(rows, head * rows_ + row, place, step); });
      }
    }
  }

  /// Points a step at copies of its keys, for channels that cannot be loaded where they are.
  void gather(Step& step, const PagesView& pages) {
    for (int run = 0; run < kRuns; ++run) {
      auto* copy = reinterpret_cast<Element*>(spare_ + run * padded_);
      Math::gather(copy, step.now[run], pages, 0, cache_.qk_dim);
      step.now[run] = copy;
    }
  }

  /// Calls action(row, count) over the rows of a head, with `count` a constant of at most kGroup.
  template <typename Action>
  void in_row_groups(Action action) const {
    int32_t row = 0;
    for (; row + kGroup <= rows_; row += kGroup) action(row, std::integral_constant<int, kGroup>{});
    if (rows_ - row == 3) action(row, std::integral_constant<int, 3>{});
    if (rows_ - row == 2) action(row, std::integral_constant<int, 2>{});
    if (rows_ - row == 1) action(row, std::integral_constant<int, 1>{});
  }

  /// Calls action(channel, width) over a row.
  template <typename Action>
  [[gnu::always_inline]] static void across(int64_t padded, Action action) {
    int64_t channel = 0;
    for (; channel + 2 * kLanes <= padded; channel += 2 * kLanes) action(channel, Width<2>{});
    if (channel < padded) action(channel, Width<1>{});
  }

  // The two inner loops stay out of line, where their pointers get registers.

  template <int kRows>
  [[gnu::noinline]] void score(int32_t state, int32_t place, const Step& step) {
    // A key needs two registers for its channels and one for each row's sum.
    constexpr int kKeys = kRuns * (kRows + 2) < Isa::kRegisters ? kRuns : kRuns / 2;
    constexpr int kSums = round_up(kRows * kKeys, 4);
    const Step keys = step;
    const int64_t padded = padded_;
    const float* queries = queries_ + state * padded;
    float* scores = weights_ + state * kBlock + place;
#pragma GCC unroll 2
    for (int first = 0; first < kRuns; first += kKeys) {
      Floats sums[kSums]{};
      across(padded, [&]<int kWidth>(int64_t channel, Width<kWidth>) __attribute__((always_inline)) {
        std::array<Floats, kWidth> loaded[kKeys];
#pragma GCC unroll 4
        for (int key = 0; key < kKeys; ++key) loaded[key] = keys.template read<kWidth>(first + key, channel);
#pragma GCC unroll 8
        for (int index = 0; index < kWidth * kRows; ++index) {
          const int row = index % kRows;
          const Floats query = Math::in_register(load(queries + channel * kRows + index * kLanes));
#pragma GCC unroll 4
          for (int key = 0; key < kKeys; ++key) {
            Floats& sum = sums[row * kKeys + key];
            sum = multiply_add(query, loaded[key][index / kRows], sum);
          }
        }
      });
      float dots[kSums];
#pragma GCC unroll 4
      for (int index = 0; index < kSums; index += 4) {
        Math::store_sums(dots + index, sums[index], sums[index + 1], sums[index + 2], sums[index + 3]);
      }
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(scores + row * kBlock + first, dots + row * kKeys, kKeys * sizeof(float));
      }
    }
  }

  template <int kRows>
  [[gnu::noinline]] void add_values(int32_t state, int32_t place, const Step& step) {
    const Step values = step;  // A copy, which the stores below cannot alias.
    const int64_t padded = padded_;
    float* sums = block_sums_ + state * padded;
    const float* weights = weights_ + state * kBlock + place;
    across(padded, [&]<int kWidth>(int64_t channel, Width<kWidth>) __attribute__((always_inline)) {
      std::array<Floats, kWidth> loaded[kRuns];
#pragma GCC unroll 4
      for (int run = 0; run < kRuns; ++run) loaded[run] = values.template read<kWidth>(run, channel);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        float* target = sums + channel * kRows + row * kLanes;
        Floats sum[kWidth];
        for (int half = 0; half < kWidth; ++half) sum[half] = load(target + half * kRows * kLanes);
#pragma GCC unroll 4
        for (int run = 0; run < kRuns; ++run) {
          const Floats weight = broadcast(weights[row * kBlock + run]);
          for (int half = 0; half < kWidth; ++half)
            sum[half] = multiply_add(weight, loaded[run][half], sum[half]);
        }
        for (int half = 0; half < kWidth; ++half) store(target + half * kRows * kLanes, sum[half]);
      }
    });
  }

  /// Turns one row's scores into weights, and moves its running state to the new peak.
  void weigh(int32_t state, KeyBlock block) {
    float* scores = weights_ + state * kBlock;
    const int32_t index = state % rows_ / run_.schedule.slicing.group;
    Math::cap_scores(scores, round_up(block.count, kRuns), run_.arguments.softcap);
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
    const Strided vectors = vectors_of(state);
    float* sums = sums_ + vectors.first;
    float* recent = block_sums_ + vectors.first;
    for (int64_t index = 0, end = padded_ / kLanes * vectors.stride; index < end; index += vectors.stride) {
      store(sums + index, (load(sums + index) + load(recent + index)) * decay);
      store(recent + index, Floats{});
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
  int32_t lead_;  // How many places the prefetch is ahead.
  // Three tiles, laid out by vectors_of.
  float* queries_;     // [states, padded]
  float* sums_;        // [states, padded]
  float* block_sums_;  // [states, padded]
  float* spare_;       // [kRuns, padded]: gathered keys, and before and after the blocks one row in transit.
  float* weights_;     // [states, kBlock], by place.
  float* peaks_;       // [states]
  float* totals_;      // [states]
  // This block's keys and values, then the next block's. What lies beyond is only ever prefetched.
  std::array<const Element*, 4 * kBlock> queue_;
};

}  // namespace cascadekv::cpu
