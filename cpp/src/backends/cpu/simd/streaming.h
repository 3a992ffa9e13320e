// Attention for a few rows, where memory bandwidth is the limit. Channels lie across the vector lanes, and K
// and V go straight from the KV cache to registers.
//
// A core reads memory twice as fast in a few long sequential streams as it does by software prefetch alone.
// So a block of keys is cut into four streams, which are read side by side: first all of K, then all of V. A
// step takes the next key of each stream, for every head that is stored with it. A key's "turn" is its index
// in that reading order.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element>
class StreamingAttention : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

  static constexpr int32_t kBlock = 64;  // Keys in one update of the online softmax.
  static constexpr int32_t kStreams = 4;
  static constexpr int32_t kGroup = 4;             // Rows that share each load.
  static constexpr int32_t kPrefetchBytes = 2048;  // How far ahead in each stream.

  /// Channels are taken two vectors at a time, and then one if it is left over.
  template <int kVectors>
  using Width = std::integral_constant<int, kVectors>;

  /// The keys or values of one step and one head, and those to prefetch while they are used.
  struct Step {
    std::array<const Element*, kStreams> now;
    std::array<const Element*, kStreams> later;

    template <int kWidth>
    [[nodiscard, gnu::always_inline]] std::array<Floats, kWidth> read(int stream, int64_t channel) const {
      constexpr size_t kBytes = sizeof(Element) * kLanes * kWidth;
      if (kBytes >= kCacheLine || channel * sizeof(Element) % kCacheLine == 0) {
        Math::prefetch(later[stream] + channel, kBytes);
      }
      return Math::template load_vectors<kWidth>(now[stream] + channel);
    }
  };

 public:
  /// For KV heads [first_head, first_head + heads). A "state" is one row of one of those heads.
  StreamingAttention(const Run& run, const WorkItem& item, int32_t first_head, int32_t heads)
      : run_(run),
        item_(item),
        cache_(run.arguments.cache),
        first_head_(first_head),
        heads_(heads),
        rows_(item.queries * run.schedule.slicing.group),
        states_(heads * rows_),
        qk_padded_(round_up(cache_.qk_dim, kLanes)),
        v_padded_(round_up(cache_.v_dim, kLanes)),
        prefetch_turns_(std::min(
            kBlock, kStreams * ceil_div<int32_t>(kPrefetchBytes, heads * qk_padded_ * sizeof(Element)))) {
    const int64_t q_tile = states_ * qk_padded_;
    const int64_t out_tile = states_ * v_padded_;
    const int64_t buffer = kStreams * std::max(qk_padded_, v_padded_);
    queries_ = thread_scratch(q_tile + 2 * out_tile + buffer + int64_t{states_} * (kBlock + 3));
    sums_ = queries_ + q_tile;
    block_sums_ = sums_ + out_tile;
    buffer_ = block_sums_ + out_tile;
    weights_ = buffer_ + buffer;
    maxima_ = weights_ + int64_t{states_} * kBlock;
    totals_ = maxima_ + states_;
    late_scales_ = totals_ + states_;
    std::fill_n(sums_, 2 * out_tile, 0.0F);
    std::fill_n(maxima_, states_, -kInfinity);
    std::fill_n(totals_, states_, 0.0F);
  }

  void attend(const Kernels& kernels) {
    for (int32_t state = 0; state < states_; ++state) {
      const Row row = row_at(state);
      const LogitScale scale = logit_scale(run_.arguments, row.kv_head, kLoadDivisor<Element>);
      late_scales_[state] = scale.late;
      Math::load_query(buffer_, run_.arguments, row, scale.early, qk_padded_);
      for_each_channel(state, qk_padded_,
                       [&](int64_t channel, int64_t index) { queries_[index] = buffer_[channel]; });
    }
    queue_.fill(static_cast<const Element*>(cache_.k.data));
    locate(block_at(item_.key_begin), queue_.data());
    for (int32_t first = item_.key_begin; first < item_.key_end; first += kBlock) {
      const KeyBlock block = block_at(first);
      const int32_t turns = round_up(block.count, kStreams);
      const auto next = std::span(queue_).subspan(2 * turns, 2 * kBlock);
      if (first + block.count < item_.key_end) locate(block_at(first + kBlock), next.data());
      for_each_step(cache_.k, cache_.qk_dim, queue_.data(), turns,
                    [&](auto rows, int32_t state, int32_t turn, const auto& keys) {
                      compute_logits<rows>(state, turn, keys);
                    });
      for (int32_t state = 0; state < states_; ++state) online_softmax(state, block);
      for_each_step(cache_.v, cache_.v_dim, &queue_[turns], turns,
                    [&](auto rows, int32_t state, int32_t turn, const auto& values) {
                      accumulate_values<rows>(state, turn, values);
                    });
      std::copy(next.begin(), next.end(), queue_.begin());
    }
    for (int32_t state = 0; state < states_; ++state) {
      add_block_sums(state, broadcast(1));
      for_each_channel(state, v_padded_,
                       [&](int64_t channel, int64_t index) { buffer_[channel] = sums_[index]; });
      finish_row(kernels, run_, item_, row_at(state),
                 {buffer_, shift_for(maxima_[state]), totals_[state], kLoadDivisor<Element>});
    }
  }

 private:
  [[nodiscard]] Row row_at(int32_t state) const {
    // A GQA group of so few rows is never cut, so head slices and KV heads are the same.
    return row_of(run_, {item_, run_.schedule.slicing[first_head_ + state / rows_]}, state % rows_);
  }

  struct Strided {
    int64_t first;
    int64_t stride;
  };

  /// Where a state's vectors are in a tile. The rows of a group are interleaved, so one pointer serves them
  /// all.
  [[nodiscard]] Strided vectors_of(int32_t state, int64_t padded) const {
    const int32_t row = state % rows_;
    const int32_t in_group = row % kGroup;
    return {(state - in_group) * padded + in_group * kLanes,
            std::min(kGroup, rows_ - row + in_group) * kLanes};
  }

  /// Calls visit(channel, index in the tile) for each channel of a state. Tiles are in load_vectors' order.
  template <typename Visit>
  void for_each_channel(int32_t state, int64_t padded, Visit visit) const {
    const Strided vectors = vectors_of(state, padded);
    int64_t index = vectors.first;
    across_channels(padded, [&]<int kWidth>(int64_t channel, Width<kWidth>) {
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

  /// Which key of a block is read in the given turn. Up to three turns get a key past the block's end.
  static int32_t key_in(uint32_t turn, KeyBlock block) {
    return turn / kStreams + turn % kStreams * ceil_div(block.count, kStreams);
  }

  /// Lists a block's keys by turn, then its values. Spare turns repeat the last key, and get a weight of 0.
  void locate(KeyBlock block, const Element** queue) const {
    std::array<int64_t, kBlock> k;
    std::array<int64_t, kBlock> v;
    locate_keys(run_, item_, block, k.data(), v.data());
    const auto* keys = static_cast<const Element*>(cache_.k.data) + first_head_ * cache_.k.head_stride;
    const auto* values = static_cast<const Element*>(cache_.v.data) + first_head_ * cache_.v.head_stride;
    const int32_t turns = round_up(block.count, kStreams);
    for (int32_t turn = 0; turn < turns; ++turn) {
      const int32_t key = std::min(key_in(turn, block), block.count - 1);
      queue[turn] = keys + k[key];
      queue[turns + turn] = values + v[key];
    }
  }

  /// Calls action(rows, first state, first turn, step) for every step, head and group of rows.
  template <typename Action>
  void for_each_step(const PagesView& pages, int32_t dim, const Element* const* queue, int32_t turns,
                     Action action) {
    const bool loads_in_place = pages.quad_stride == 4 && dim % kLanes == 0;
    if (!loads_in_place) std::fill_n(buffer_, kStreams * round_up(dim, kLanes), 0.0F);
    for (int32_t turn = 0; turn < turns; turn += kStreams) {
      for (int32_t head = 0; head < heads_; ++head) {
        Step step;
        for (int stream = 0; stream < kStreams; ++stream) {
          step.now[stream] = queue[turn + stream] + head * pages.head_stride;
          step.later[stream] = queue[turn + stream + prefetch_turns_] + head * pages.head_stride;
        }
        if (!loads_in_place) gather(step, pages, dim);
        for_each_group([&](int32_t row, auto rows) { action(rows, head * rows_ + row, turn, step); });
      }
    }
  }

  /// Points a step at contiguous, padded copies of its keys or values.
  void gather(Step& step, const PagesView& pages, int32_t dim) {
    for (int stream = 0; stream < kStreams; ++stream) {
      auto* copy = reinterpret_cast<Element*>(buffer_ + stream * round_up(dim, kLanes));
      Math::gather(copy, step.now[stream], pages, 0, dim);
      step.now[stream] = copy;
    }
  }

  /// Calls action(row, count) over the rows of a head, with `count` a constant of at most kGroup.
  template <typename Action>
  void for_each_group(Action action) const {
    int32_t row = 0;
    for (; row + kGroup <= rows_; row += kGroup) action(row, std::integral_constant<int, kGroup>{});
    if (rows_ - row == 3) action(row, std::integral_constant<int, 3>{});
    if (rows_ - row == 2) action(row, std::integral_constant<int, 2>{});
    if (rows_ - row == 1) action(row, std::integral_constant<int, 1>{});
  }

  /// Calls action(channel, width) over a row.
  template <typename Action>
  [[gnu::always_inline]] static void across_channels(int64_t padded, Action action) {
    int64_t channel = 0;
    for (; channel + 2 * kLanes <= padded; channel += 2 * kLanes) action(channel, Width<2>{});
    if (channel < padded) action(channel, Width<1>{});
  }

  // The two inner loops are not inlined, so that their pointers stay in registers.

  /// Q K^T for one step.
  template <int kRows>
  [[gnu::noinline]] void compute_logits(int32_t state, int32_t turn, const Step& step) {
    // A key needs two registers for its channels and one for each row's sum.
    constexpr int kKeys = kStreams * (kRows + 2) < Isa::kRegisters ? kStreams : kStreams / 2;
    constexpr int kSums = round_up(kRows * kKeys, 4);
    const Step keys = step;
    const int64_t padded = qk_padded_;
    const float* queries = queries_ + state * padded;
    float* logits = weights_ + state * kBlock + turn;
#pragma GCC unroll 2
    for (int first = 0; first < kStreams; first += kKeys) {
      Floats sums[kSums]{};
      across_channels(padded, [&]<int kWidth>(int64_t channel, Width<kWidth>) __attribute__((always_inline)) {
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
        std::memcpy(logits + row * kBlock + first, dots + row * kKeys, kKeys * sizeof(float));
      }
    }
  }

  /// P V for one step.
  template <int kRows>
  [[gnu::noinline]] void accumulate_values(int32_t state, int32_t turn, const Step& step) {
    const Step values = step;  // A copy, which the stores below cannot alias.
    const int64_t padded = v_padded_;
    float* sums = block_sums_ + state * padded;
    const float* weights = weights_ + state * kBlock + turn;
    across_channels(padded, [&]<int kWidth>(int64_t channel, Width<kWidth>) __attribute__((always_inline)) {
      std::array<Floats, kWidth> loaded[kStreams];
#pragma GCC unroll 4
      for (int stream = 0; stream < kStreams; ++stream)
        loaded[stream] = values.template read<kWidth>(stream, channel);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        float* target = sums + channel * kRows + row * kLanes;
        Floats sum[kWidth];
        for (int half = 0; half < kWidth; ++half) sum[half] = load(target + half * kRows * kLanes);
#pragma GCC unroll 4
        for (int stream = 0; stream < kStreams; ++stream) {
          const Floats weight = broadcast(weights[row * kBlock + stream]);
          for (int half = 0; half < kWidth; ++half)
            sum[half] = multiply_add(weight, loaded[stream][half], sum[half]);
        }
        for (int half = 0; half < kWidth; ++half) store(target + half * kRows * kLanes, sum[half]);
      }
    });
  }

  /// Turns one state's logits into weights, and rescales its sums to the new running maximum.
  void online_softmax(int32_t state, KeyBlock block) {
    float* logits = weights_ + state * kBlock;
    const int32_t query = state % rows_ / run_.schedule.slicing.group;
    Math::scale_and_cap(logits, round_up(block.count, kStreams), late_scales_[state], run_.arguments.softcap);
    if (block.count < kBlock ||
        needs_masking(run_.arguments, run_.schedule.queries[item_.first_query + query], block)) {
      mask(logits, row_at(state), block);
    }
    Floats maxima = broadcast(maxima_[state]);
    for (int32_t turn = 0; turn < kBlock; turn += kLanes) maxima = Math::max(maxima, load(logits + turn));
    const float maximum = Math::max_of(maxima);
    const float shift = shift_for(maximum);
    Floats total{};
    for (int32_t turn = 0; turn < kBlock; turn += kLanes) {
      const Floats weights = Math::exp(load(logits + turn) - shift);
      store(logits + turn, weights);
      total += weights;
    }
    const Floats rescale = Math::exp(broadcast(maxima_[state] - shift));
    add_block_sums(state, rescale);
    totals_[state] = totals_[state] * rescale[0] + Math::sum_of(total);
    maxima_[state] = maximum;
  }

  /// Calls apply_masks, which takes logits by key and not by turn, and hides the turns that have no key.
  void mask(float* logits, const Row& row, KeyBlock block) const {
    const int32_t turns = round_up(block.count, kStreams);
    std::array<float, kBlock> by_key;
    for (int32_t turn = 0; turn < turns; ++turn) by_key[key_in(turn, block)] = logits[turn];
    apply_masks(run_.arguments, row, block, by_key.data(), 1);
    std::fill(by_key.begin() + block.count, by_key.begin() + turns, -kInfinity);
    for (int32_t turn = 0; turn < turns; ++turn) logits[turn] = by_key[key_in(turn, block)];
    std::fill(logits + turns, logits + kBlock, -kInfinity);
  }

  /// Each block is summed from zero and then added, so that a long row does not round its small terms away.
  void add_block_sums(int32_t state, Floats rescale) {
    const Strided vectors = vectors_of(state, v_padded_);
    float* sums = sums_ + vectors.first;
    float* recent = block_sums_ + vectors.first;
    for (int64_t index = 0, end = v_padded_ / kLanes * vectors.stride; index < end; index += vectors.stride) {
      store(sums + index, (load(sums + index) + load(recent + index)) * rescale);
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
  int64_t qk_padded_;
  int64_t v_padded_;
  int32_t prefetch_turns_;  // How far the prefetch is ahead.
  // Three tiles, laid out by vectors_of.
  float* queries_;      // [states, qk_padded]
  float* sums_;         // [states, v_padded]
  float* block_sums_;   // [states, v_padded]
  float* buffer_;       // A step's gathered keys or values. Before and after the blocks, one query or result.
  float* weights_;      // [states, kBlock] by turn: first logits, then softmax weights.
  float* maxima_;       // [states]
  float* totals_;       // [states]: the sum of the weights.
  float* late_scales_;  // [states]
  // This block's keys and values, then the next block's. Entries beyond those are only ever prefetched.
  std::array<const Element*, 4 * kBlock> queue_;
};

}  // namespace cascadekv::cpu
