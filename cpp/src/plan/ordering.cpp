#include "plan/ordering.h"

#include <tuple>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::planner {
namespace {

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

/// Puts the most costly items first. Those of equal cost that start at the same key form a band.
void order_items(Schedule& schedule, const std::vector<Tile>& tiles, const std::vector<Piece>& pieces) {
  if (std::ssize(pieces) > kMaxCount / schedule.slicing.count) {
    throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " tasks"));
  }
  using Band = std::tuple<double, int32_t, int32_t>;  // -cost, and the page id and slot of the first key.
  std::vector<std::pair<Band, int32_t>> order;
  order.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    const int32_t page = schedule.pages[tiles[piece.tile].first_page + piece.keys.begin / schedule.page_size];
    order.emplace_back(Band{-piece.cost, page, piece.keys.begin % schedule.page_size},
                       static_cast<int32_t>(order.size()));
  }
  std::ranges::sort(order);

  schedule.items.reserve(order.size());
  for (int32_t begin = 0, end = 0; begin < std::ssize(order); begin = end) {
    while (end < std::ssize(order) && order[end].first == order[begin].first) ++end;
    for (int32_t index = begin; index < end; ++index) {
      const Piece& piece = pieces[order[index].second];
      const Tile& tile = tiles[piece.tile];
      schedule.items.push_back({tile.queries.begin, tile.queries.size(), tile.first_page, piece.keys.begin,
                                piece.keys.end, piece.split, begin, end - begin});
    }
  }
}

}  // namespace

Schedule make_schedule(Tiling tiling, const std::vector<Piece>& pieces, const Requests& requests,
                       const HeadSlicing& slicing) {
  Schedule schedule;
  schedule.queries = std::move(tiling.queries);
  schedule.pages = std::move(tiling.pages);
  schedule.page_size = requests.page_size;
  schedule.slicing = slicing;
  assign_slots(schedule, tiling.tiles, pieces, requests.rows);
  order_items(schedule, tiling.tiles, pieces);
  return schedule;
}

}  // namespace cascadekv::planner
