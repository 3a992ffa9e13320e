// One task of the backward pass that contract/backward.h describes. The rows that it owns lie across the
// vector lanes, in panels. Those of the other side are streamed past them in blocks, as they are stored.
//
// Each side has two operands. A key's are K and V, and a query's are Q and dO. Their products give the logits
// and dP, whichever side is owned.
#pragma once

#include "backends/cpu/simd/panel_product.h"

namespace cascadekv::cpu {

enum class Owned : std::uint8_t { keys, queries };

template <typename Isa, Owned kOwned>
class BackwardTile : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Product = PanelProduct<Isa, 2>;
  using Floats = typename Isa::Floats;
  using Integers = decltype(Floats{} < Floats{});
  using Math::broadcast, Math::kLanes, Math::load, Math::store;

  static constexpr bool kOwnsKeys = kOwned == Owned::keys;
  static constexpr int32_t kPanel = 2 * kLanes;
  static constexpr int32_t kBlock = 96;

  /// A key, or a query for one head. The fields are numbers, or vectors with a row in each lane.
  template <typename Integer, typename Float>
  struct Entry {
    Integer token;
    Integer position;
    Integer subtree_end;
    Float lse;  // Of a query only, as is delta.
    Float delta;
  };

  /// Bounds on the entries of a panel.
  struct Span {
    int32_t first;
    int32_t last;
    int32_t subtree_end;

    [[nodiscard]] bool may_be_seen_by(const Span& queries) const {
      return first <= queries.last && subtree_end > queries.first;
    }
  };

  struct Panel {
    Entry<Integers, Floats> halves[2];  // A spare lane is zeros, and is never stored.
    Span span;
  };

 public:
  BackwardTile(const BackwardRun& run, int32_t kv_head, int64_t first, int32_t count)
      : run_(run),
        arguments_(run.arguments),
        kv_head_(kv_head),
        first_(first),
        count_(count),
        group_(arguments_.heads.group()),
        qk_dim_(arguments_.heads.qk_dim),
        v_dim_(arguments_.heads.v_dim),
        // The extra vector keeps a column of the block from falling into a few cache sets.
        pitch_(round_up(qk_dim_, kLanes) + round_up(v_dim_, kLanes) + kLanes) {
    const size_t tile = static_cast<size_t>(round_up(count, kPanel)) * (qk_dim_ + v_dim_);
    owned_ = thread_scratch(2 * tile + size_t{kBlock} * pitch_);
    gradients_ = owned_ + tile;
    block_ = gradients_ + tile;
    std::fill_n(owned_, 2 * tile, 0.0F);
  }

  void compute() {
    for (int32_t index = 0; index < count_; ++index) load_owned(index);
    const TreeTile tile(run_.tokens.data(), owned_row(0).token, owned_row(count_ - 1).token + 1,
                        arguments_.window);
    if constexpr (kOwnsKeys) {
      for (int32_t query = tile.begin; query < tile.subtree_end; query = tile.query_from(query + 1)) {
        for (int32_t head = 0; head < group_; ++head) stream({query, kv_head_ * group_ + head});
      }
    } else {
      for (int32_t key = tile.end - 1; key >= 0; key = tile.key_below(key)) stream({key, kv_head_});
    }
    finish_block();
    for (int32_t index = 0; index < count_; ++index) store_gradients(index);
  }

 private:
  struct TokenHead {
    int32_t token;
    int32_t head;
  };

  [[nodiscard]] TokenHead owned_row(int32_t index) const {
    const int64_t number = first_ + index;
    if constexpr (kOwnsKeys) return {static_cast<int32_t>(number), kv_head_};
    return {static_cast<int32_t>(number / group_), kv_head_ * group_ + static_cast<int32_t>(number % group_)};
  }

  /// Where a row starts in a tile of [panels, qk_dim + v_dim, kPanel].
  float* column_of(float* tile, int32_t index) const {
    return tile + index / kPanel * kPanel * (qk_dim_ + v_dim_) + index % kPanel;
  }

  /// Where the second operand is in a row of the block.
  [[nodiscard]] int32_t second() const { return round_up(qk_dim_, kLanes); }

  /// Widens both operands of a row into `target` [pitch].
  template <bool kIsKey>
  Entry<int32_t, float> read(TokenHead which, float* target) const {
    const TreeToken token = run_.tokens[which.token];
    const auto widen = [&](float* floats, const RowsView& rows, int32_t dim) {
      Math::with_element(rows.dtype, [&]<typename Element>(Element) {
        Math::widen(floats, reinterpret_cast<const Element*>(row_address(rows, token.row, which.head)), {},
                    dim);
      });
    };
    widen(target, kIsKey ? arguments_.k : arguments_.q, qk_dim_);
    widen(target + second(), kIsKey ? arguments_.v : arguments_.grad_state.out, v_dim_);
    if constexpr (kIsKey) return {which.token, token.position, token.subtree_end, 0, 0};
    return {which.token, token.position, token.subtree_end,
            lse_at(arguments_.state.lse, token.row, which.head),
            run_.deltas[int64_t{token.row} * arguments_.heads.q_heads + which.head]};
  }

  void load_owned(int32_t index) {
    const auto entry = read<kOwnsKeys>(owned_row(index), block_);
    float* column = column_of(owned_, index);
    for (int32_t channel = 0; channel < qk_dim_; ++channel) column[channel * kPanel] = block_[channel];
    column += qk_dim_ * kPanel;
    for (int32_t channel = 0; channel < v_dim_; ++channel)
      column[channel * kPanel] = block_[second() + channel];

    Panel& panel = panels_[index / kPanel];
    if (index % kPanel == 0) panel = {{}, {entry.token, 0, 0}};
    panel.span.last = entry.token;
    panel.span.subtree_end = std::max(panel.span.subtree_end, entry.subtree_end);
    auto& half = panel.halves[index % kPanel / kLanes];
    const int32_t lane = index % kLanes;
    half.token[lane] = entry.token;
    half.position[lane] = entry.position;
    half.subtree_end[lane] = entry.subtree_end;
    half.lse[lane] = entry.lse;
    half.delta[lane] = entry.delta;
  }

  void stream(TokenHead which) {
    entries_[streamed_] = read<!kOwnsKeys>(which, block_ + streamed_ * pitch_);
    if (++streamed_ == kBlock) finish_block();
  }

  void finish_block() {
    for (int32_t first_row = 0; first_row < count_; first_row += kPanel) {
      const Span& panel = panels_[first_row / kPanel].span;
      const auto may_meet = [&](int32_t index) {
        const Span one{entries_[index].token, entries_[index].token, entries_[index].subtree_end};
        return kOwnsKeys ? panel.may_be_seen_by(one) : one.may_be_seen_by(panel);
      };
      int32_t begin = 0;
      int32_t end = streamed_;
      while (begin < end && !may_meet(begin)) ++begin;
      while (begin < end && !may_meet(end - 1)) --end;
      if (begin < end) add_to_panel(first_row, begin, end - begin);
    }
    streamed_ = 0;
  }

  /// For the block's entries [first, first + count).
  void add_to_panel(int32_t first_row, int32_t first, int32_t count) {
    const auto nothing = [] {};
    const float* operands = block_ + first * pitch_;
    const float* owned = column_of(owned_, first_row);
    Product::template multiply<false>(weights_, count, {operands, pitch_, 1}, owned, qk_dim_, nullptr,
                                      nothing);
    Product::template multiply<false>(grad_logits_, count, {operands + second(), pitch_, 1},
                                      owned + qk_dim_ * kPanel, v_dim_, nullptr, nothing);
    const Panel& panel = panels_[first_row / kPanel];
    for (int32_t index = 0; index < count; ++index) {
      for (int half = 0; half < 2; ++half) {
        const int32_t offset = index * kPanel + half * kLanes;
        if constexpr (kOwnsKeys) {
          differentiate(entries_[first + index], panel.halves[half], offset);
        } else {
          differentiate(panel.halves[half], entries_[first + index], offset);
        }
      }
    }
    const Floats ones[2]{broadcast(1), broadcast(1)};
    float* gradients = column_of(gradients_, first_row);
    Product::template multiply<true>(gradients, qk_dim_, {operands, 1, pitch_}, grad_logits_, count, ones,
                                     nothing);
    if constexpr (kOwnsKeys) {
      Product::template multiply<true>(gradients + qk_dim_ * kPanel, v_dim_, {operands + second(), 1, pitch_},
                                       weights_, count, ones, nothing);
    }
  }

  /// Turns one vector of q.k into P, and one of dP into dS, which still lacks the scale.
  [[gnu::always_inline]] void differentiate(const auto& query, const auto& key, int32_t offset) {
    Floats logits = load(weights_ + offset) * arguments_.scale;
    Floats gradients = load(grad_logits_ + offset) - query.delta;
    if (arguments_.softcap != 0) {
      logits = Math::softcap(logits, arguments_.softcap);
      const Floats tanh = logits / arguments_.softcap;
      gradients *= (1 - tanh) * (1 + tanh);
    }
    // Rounding can put a huge logit above its row's LSE.
    const Floats exponents = logits - query.lse;
    const Floats weights = Math::exp(exponents > 0 ? Floats{} : exponents);
    // The sign bit is set if the key is later, on another branch, or behind the window.
    const Integers hidden = (query.token - key.token) | (key.subtree_end - 1 - query.token) |
                            (arguments_.window - 1 - query.position + key.position);
    store(weights_ + offset, hidden < 0 ? Floats{} : weights);
    store(grad_logits_ + offset, hidden < 0 ? Floats{} : weights * gradients);
  }

  void store_gradients(int32_t index) {
    const TokenHead which = owned_row(index);
    const auto store_row = [&](const RowsView& rows, const float* column, int32_t dim, float factor) {
      for (int32_t channel = 0; channel < dim; ++channel) block_[channel] = column[channel * kPanel];
      Math::narrow(row_address(rows, run_.tokens[which.token].row, which.head), rows.dtype, block_, factor,
                   dim);
    };
    const float* column = column_of(gradients_, index);
    store_row(kOwnsKeys ? arguments_.grad_k : arguments_.grad_q, column, qk_dim_, arguments_.scale);
    if constexpr (kOwnsKeys) store_row(arguments_.grad_v, column + qk_dim_ * kPanel, v_dim_, 1);
  }

  const BackwardRun& run_;
  const BackwardArguments& arguments_;
  int32_t kv_head_;
  int64_t first_;
  int32_t count_;
  int32_t group_;
  int32_t qk_dim_;
  int32_t v_dim_;
  int32_t pitch_;
  float* owned_;          // [panels, qk_dim + v_dim, kPanel]: both operands.
  float* gradients_;      // The same for dK and dV, or for dQ.
  float* block_;          // [kBlock, pitch]: both operands. Before and after the blocks, one owned row.
  int32_t streamed_ = 0;  // The block's entries so far.
  Entry<int32_t, float> entries_[kBlock];
  Panel panels_[kBackwardTileRows / kPanel];
  alignas(64) float weights_[kBlock * kPanel];      // [entries, kPanel]: first q.k, then P.
  alignas(64) float grad_logits_[kBlock * kPanel];  // First dP, then dS.
};

}  // namespace cascadekv::cpu
