#include "plan/tiling.h"

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/windows.h"

namespace cascadekv::planner {
namespace {

/// Appends the pages that hold `keys`, and returns the position of slot 0 of the first.
int32_t add_pages(Tiling& tiling, const Node& node, Interval keys, int32_t page_size) {
  const Interval entries{(keys.begin - node.origin) / page_size, ceil_div(keys.end - node.origin, page_size)};
  if (entries.size() > kMaxCount - std::ssize(tiling.pages)) {
    throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " pages"));
  }
  const std::span<const int32_t> pages(node.pages + entries.begin, entries.size());
  int32_t lowest = 0;
  int32_t highest = tiling.highest_page;
  for (const int32_t page : pages) {
    lowest = std::min(lowest, page);
    highest = std::max(highest, page);
  }
  if (lowest < 0) {
    const int64_t entry = entries.begin + (std::ranges::find(pages, lowest) - pages.begin());
    throw ValueError(text("table gives page id ", lowest, " for token ", node.origin + entry * page_size,
                          " of request ", node.source, ", expected an id >= 0 wherever a query can see"));
  }
  tiling.highest_page = highest;
  tiling.pages.insert(tiling.pages.end(), pages.begin(), pages.end());
  return node.origin + entries.begin * page_size;
}

/// Adds the queries that see some of `keys`, numbering keys from position `base`.
void stack_queries(Tiling& tiling, std::span<const int32_t> members, const Requests& requests, Interval keys,
                   int32_t base) {
  for (const int32_t member : members) {
    const Request& request = requests.list[member];
    if (request.queries > kMaxCount - std::ssize(tiling.queries)) {
      throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " tile rows"));
    }
    for (int32_t query = 0; query < request.queries; ++query) {
      const Interval seen = requests.visible(request, query).within(keys);
      if (seen.empty()) continue;
      tiling.queries.push_back({request.first_row + query, seen.begin - base, seen.end - base,
                                request.length - base, TileQuery::kFinal, member,
                                request.position_of(query) - base});
    }
  }
}

Interval keys_seen_by(const Tiling& tiling, Interval queries) {
  Interval keys{kMaxCount, 0};
  for (int32_t index = queries.begin; index < queries.end; ++index) {
    keys.begin = std::min(keys.begin, tiling.queries[index].visible_begin);
    keys.end = std::max(keys.end, tiling.queries[index].visible_end);
  }
  return keys;
}

/// Cuts the queries from `begin` on into tiles.
void close_tiles(Tiling& tiling, int32_t node, int32_t first_page, int32_t begin, int32_t width) {
  for (const auto end = static_cast<int32_t>(tiling.queries.size()); begin < end; begin += width) {
    const Interval queries{begin, std::min(begin + width, end)};
    tiling.tiles.push_back({node, queries, first_page, keys_seen_by(tiling, queries), 1});
  }
}

void add_segment(Tiling& tiling, const Forest& forest, const Segment& segment, const Costs& costs,
                 Share share) {
  const Requests& requests = forest.requests;
  const Node& node = forest.nodes[segment.node];
  const auto first_page = static_cast<int32_t>(tiling.pages.size());
  const int32_t base = add_pages(tiling, node, segment.keys, requests.page_size);
  const size_t first_tile = tiling.tiles.size();
  int64_t tokens = 0;

  const auto add_tiles = [&](std::span<const int32_t> members, Interval keys) {
    const auto begin = static_cast<int32_t>(tiling.queries.size());
    stack_queries(tiling, members, requests, keys, base);
    close_tiles(tiling, segment.node, first_page, begin, costs.queries_per_tile());
    tokens += keys.size();
  };
  if (requests.window == 0 || node.members.size() == 1) {
    add_tiles(forest.members_of(node), segment.keys);
  } else {
    const WindowCover cover = cover_windows(forest.members_of(node), segment.keys, requests, costs, share);
    for (const auto& [members, keys] : cover.rectangles) {
      add_tiles(std::span(cover.members).subspan(members.begin, members.size()), keys);
    }
  }

  double keys_in_tiles = 0;
  for (const Tile& tile : std::span(tiling.tiles).subspan(first_tile)) keys_in_tiles += tile.keys.size();
  const auto reread = static_cast<double>(tokens - segment.keys.size());
  const double fetched = segment.fetched + costs.machine().reread_cost * reread;
  for (Tile& tile : std::span(tiling.tiles).subspan(first_tile)) tile.fetched = fetched / keys_in_tiles;
  tiling.tokens += tokens;
}

}  // namespace

void add_rectangle(Tiling& tiling, const Forest& forest, int32_t node, std::span<const int32_t> members,
                   Interval keys, int32_t width) {
  const auto first_page = static_cast<int32_t>(tiling.pages.size());
  const auto begin = static_cast<int32_t>(tiling.queries.size());
  const int32_t base = add_pages(tiling, forest.nodes[node], keys, forest.requests.page_size);
  stack_queries(tiling, members, forest.requests, keys, base);
  close_tiles(tiling, node, first_page, begin, width);
  tiling.tokens += keys.size();
}

Tiling make_tiles(const Forest& forest, const std::vector<Segment>& segments, const Costs& costs,
                  Share share) {
  Tiling tiling;
  tiling.tiles.reserve(segments.size());
  tiling.queries.reserve(forest.requests.rows);
  for (const Segment& segment : segments) add_segment(tiling, forest, segment, costs, share);
  return tiling;
}

}  // namespace cascadekv::planner
