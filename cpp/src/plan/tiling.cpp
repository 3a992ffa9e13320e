#include "plan/tiling.h"

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::planner {
namespace {

void copy_pages(Tiling& tiling, const Node& node, Interval entries, int32_t page_size) {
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
}

/// Adds the queries that see some of `keys`, numbering keys from position `base`.
void stack_queries(Tiling& tiling, std::span<const int32_t> members, const Requests& requests, Interval keys,
                   int32_t base) {
  for (const int32_t member : members) {
    const Request& request = requests.list[member];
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

}  // namespace

Tiling make_tiles(const Forest& forest, const std::vector<Segment>& segments, const Requests& requests,
                  int32_t queries_per_tile) {
  const int32_t page_size = requests.page_size;
  Tiling tiling;
  tiling.tiles.reserve(segments.size());
  tiling.queries.reserve(requests.rows);
  for (const Segment& segment : segments) {
    const Node& node = forest.nodes[segment.node];
    const auto first_page = static_cast<int32_t>(tiling.pages.size());
    const auto first_query = static_cast<int32_t>(tiling.queries.size());
    const Interval entries{(segment.keys.begin - node.origin) / page_size,
                           ceil_div(segment.keys.end - node.origin, page_size)};
    if (entries.size() > kMaxCount - first_page || node.queries > kMaxCount - first_query) {
      throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " pages or tile rows"));
    }
    copy_pages(tiling, node, entries, page_size);
    stack_queries(tiling, std::span(forest.members).subspan(node.members.begin, node.members.size()),
                  requests, segment.keys, node.origin + entries.begin * page_size);

    const auto queries_end = static_cast<int32_t>(tiling.queries.size());
    const size_t first_tile = tiling.tiles.size();
    double keys_read = 0;
    for (int32_t begin = first_query; begin < queries_end; begin += queries_per_tile) {
      const Interval queries{begin, std::min(begin + queries_per_tile, queries_end)};
      tiling.tiles.push_back({segment.node, queries, first_page, keys_seen_by(tiling, queries), 0});
      keys_read += tiling.tiles.back().keys.size();
    }
    for (Tile& tile : std::span(tiling.tiles).subspan(first_tile)) tile.fetched = segment.fetched / keys_read;
    tiling.tokens += segment.keys.size();
  }
  return tiling;
}

}  // namespace cascadekv::planner
