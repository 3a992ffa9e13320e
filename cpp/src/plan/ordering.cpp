#include "plan/ordering.h"

#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::planner {
namespace {

/// Short items are set apart only if their tasks are more than this many for each worker.
constexpr int32_t kFewestShortWaves = 2;
/// A band of this many fetches its keys rarely enough.
constexpr int32_t kFewestBandItems = 4;
/// Less memory-bound work than this share of all is not worth mixing in.
constexpr double kNegligibleShare = 0.03;
/// At most this share of the short items starts between the others.
constexpr double kMostEarlyShare = 0.75;
/// A task starts early enough to take this many times its predicted time.
constexpr double kSlackMargin = 1.5;

/// Gives consecutive slots to each row that several items compute. They are in order of position, so the
/// merge gives the same bits whichever item finishes first.
/// A row that no item computes is a merge of no slots.
void assign_slots(Schedule& schedule, const std::vector<Tile>& tiles, const std::vector<Piece>& pieces,
                  int32_t rows) {
  std::vector<int32_t> splits(tiles.size(), 0);
  for (const Piece& piece : pieces) ++splits[piece.tile];
  const auto for_each_query = [&](auto visit) {
    for (size_t tile = 0; tile < tiles.size(); ++tile) {
      for (int32_t index = tiles[tile].queries.begin; index < tiles[tile].queries.end; ++index) {
        visit(schedule.queries[index], splits[tile]);
      }
    }
  };
  std::vector<int32_t> items_of_row(rows, 0);
  for_each_query([&](const TileQuery& query, int32_t count) { items_of_row[query.row] += count; });

  std::vector<int32_t> next_slot(rows, TileQuery::kFinal);
  for (int32_t row = 0; row < rows; ++row) {
    if (items_of_row[row] == 1) continue;
    if (items_of_row[row] > kMaxCount - schedule.slots) {
      throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " partial states"));
    }
    schedule.merges.push_back({row, schedule.slots, items_of_row[row]});
    next_slot[row] = schedule.slots;
    schedule.slots += items_of_row[row];
  }
  for_each_query([&](TileQuery& query, int32_t count) {
    query.first_slot = next_slot[query.row];
    if (query.first_slot != TileQuery::kFinal) next_slot[query.row] += count;
  });
}

/// Pieces that begin at the same key.
struct Band {
  Interval members;  // Of the pieces in their sorted order.
  double cost;
  bool is_memory_bound;
  double start = 0;

  [[nodiscard]] double work() const { return cost * members.size(); }
};

class ItemOrder {
 public:
  ItemOrder(Schedule& schedule, const std::vector<Tile>& tiles, const std::vector<Piece>& pieces,
            const Costs& costs)
      : schedule_(schedule), tiles_(tiles), pieces_(pieces), costs_(costs) {}

  /// The most costly items come first, so that the cheap ones fill the gaps at the end.
  void add_items() {
    if (std::ssize(pieces_) > kMaxCount / schedule_.slicing.count) {
      throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " tasks"));
    }
    const auto is_short = [&](const Piece& piece) {
      return costs_.is_short(tiles_[piece.tile].queries.size(), piece.keys.size());
    };
    // A few are quicker with a worker for each head.
    const bool has_many_short = std::ranges::count_if(pieces_, is_short) * schedule_.slicing.count >
                                kFewestShortWaves * costs_.machine().workers;
    std::vector<const Piece*> short_pieces;
    order_.reserve(pieces_.size());
    for (const Piece& piece : pieces_) {
      if (has_many_short && is_short(piece)) {
        short_pieces.push_back(&piece);
        continue;
      }
      const auto [entry, slot] = divide(piece.keys.begin, schedule_.page_size);
      order_.emplace_back(Key{-piece.cost, schedule_.pages[tiles_[piece.tile].first_page + entry], slot},
                          &piece);
    }
    std::ranges::sort(order_);
    for (const auto& [key, piece] : order_) work_ += piece->cost;
    const double share = memory_bound_share();
    if (share < kNegligibleShare) gather_readers();
    const bool is_mixed = costs_.machine().interleaves && share >= kNegligibleShare && share < 1;

    schedule_.items.reserve(pieces_.size());
    for (const Band& band : ordered_bands(is_mixed)) {
      const int32_t begin = schedule_.size().items;
      for (int32_t index = band.members.begin; index < band.members.end; ++index) {
        add_item(*order_[index].second, begin, band.members.size());
      }
    }
    for (const Piece* piece : short_pieces) add_item(*piece, schedule_.size().items, 1);
    // Some hide their memory time behind the other items, and the rest fill the gaps at the end.
    const auto count = static_cast<int32_t>(short_pieces.size());
    const double early_share = count == 0 ? 0 : std::min(slack_share(), kMostEarlyShare);
    schedule_.short_items = {count, static_cast<int32_t>(early_share * count)};
  }

 private:
  using Key = std::tuple<double, int32_t, int32_t>;  // -cost, and the page id and slot of the first key.
  using Entry = std::pair<Key, const Piece*>;

  /// How long the items in order_ take, spread evenly over the workers.
  [[nodiscard]] double run_time() const { return work_ * schedule_.slicing.count / costs_.machine().workers; }

  /// When a task must start, so as not to end after the rest.
  [[nodiscard]] double latest_start(double cost) const {
    return std::max(0.0, run_time() - kSlackMargin * cost);
  }

  /// The share of the work that is memory-bound.
  [[nodiscard]] double memory_bound_share() const {
    double memory_bound = 0;
    for (const auto& [key, piece] : order_) memory_bound += piece->is_memory_bound ? piece->cost : 0;
    return work_ == 0 ? 0 : memory_bound / work_;
  }

  /// Causal tiles read the same keys at different costs, so an order by cost would scatter them. But items
  /// may go in any order while enough cheaper ones follow to even out the end. So those form bands whatever
  /// they cost, and then the same goes for the cheaper ones.
  void gather_readers() {
    for (auto begin = order_.begin(); begin != order_.end();) {
      double gaps = begin->second->cost * costs_.machine().workers / schedule_.slicing.count;
      auto end = order_.end();
      while (end != begin && gaps > 0) gaps -= (--end)->second->cost;
      while (end != begin && end != order_.end() && end->first == (end - 1)->first) --end;
      if (end == begin || end == order_.end()) return;
      rank_by_costliest_reader({begin, end});
      begin = end;
    }
  }

  /// Entries that begin at the same key move up to the first of them.
  static void rank_by_costliest_reader(std::span<Entry> entries) {
    std::map<std::pair<int32_t, int32_t>, Key> first_at;
    for (auto& [key, piece] : entries) {
      key = first_at.try_emplace({std::get<1>(key), std::get<2>(key)}, key).first->second;
    }
    std::ranges::stable_sort(entries, {}, &Entry::first);
  }

  /// The share of the time of the items in order_ during which the costliest can still start. It is 0 if that
  /// one is memory-bound, since nothing hides behind it.
  [[nodiscard]] double slack_share() const {
    if (order_.empty() || order_.front().second->is_memory_bound) return 0;
    return latest_start(order_.front().second->cost) / run_time();
  }

  [[nodiscard]] std::vector<Band> ordered_bands(bool is_mixed) const {
    // A band runs as one, so a long one would leave no room for the other kind.
    const int32_t most =
        is_mixed ? std::max(kFewestBandItems, costs_.machine().workers / 2 / schedule_.slicing.count)
                 : kMaxCount;
    std::vector<Band> bands;
    for (int32_t begin = 0, end = 0; begin < std::ssize(order_); begin = end) {
      while (end < std::ssize(order_) && end - begin < most && order_[end].first == order_[begin].first)
        ++end;
      bands.push_back({{begin, end}, order_[begin].second->cost, order_[begin].second->is_memory_bound});
    }
    if (is_mixed) interleave(bands);
    return bands;
  }

  /// Spreads both kinds of work over the whole run, so that the time of the memory-bound kind hides behind
  /// that of the compute-bound kind.
  void interleave(std::vector<Band>& bands) const {
    const auto spread = [&](std::span<Band> kind) {
      double before = 0;
      for (Band& band : kind) band.start = std::exchange(before, before + band.work());
      const double last = std::max(kind.back().start, 1.0);
      for (Band& band : kind) band.start *= latest_start(band.cost) / last;
    };
    const auto memory_bound = std::ranges::stable_partition(bands, std::not_fn(&Band::is_memory_bound));
    if (memory_bound.empty() || memory_bound.size() == bands.size()) return;
    spread({bands.begin(), memory_bound.begin()});
    spread(memory_bound);
    std::ranges::inplace_merge(bands, memory_bound.begin(), {},
                               [](const Band& band) { return std::pair(band.start, -band.cost); });
  }

  void add_item(const Piece& piece, int32_t band_begin, int32_t band_size) {
    const Tile& tile = tiles_[piece.tile];
    schedule_.items.push_back({tile.queries.begin, tile.queries.size(), tile.first_page, piece.keys.begin,
                               piece.keys.end, piece.split, band_begin, band_size});
  }

  Schedule& schedule_;
  const std::vector<Tile>& tiles_;
  const std::vector<Piece>& pieces_;
  const Costs& costs_;
  std::vector<Entry> order_;
  double work_ = 0;  // The sum of the costs in order_.
};

}  // namespace

Schedule make_schedule(Tiling tiling, const std::vector<Piece>& pieces, const Requests& requests,
                       const Costs& costs) {
  Schedule schedule;
  schedule.queries = std::move(tiling.queries);
  schedule.pages = std::move(tiling.pages);
  schedule.page_size = requests.page_size;
  schedule.slicing = costs.slicing();
  assign_slots(schedule, tiling.tiles, pieces, requests.rows);
  ItemOrder(schedule, tiling.tiles, pieces, costs).add_items();
  return schedule;
}

}  // namespace cascadekv::planner
