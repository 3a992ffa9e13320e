#include "plan/cells.h"

#include <bit>
#include <map>

namespace cascadekv::planner {
namespace {

constexpr int32_t kShortestCell = 512;
/// Cells grow with their position, so that the states of a long request grow only with its logarithm.
constexpr uint32_t kCellsPerDoubling = 16;

/// The sizes are powers of two, and each cell begins at a multiple of its size.
struct Grid {
  int32_t shortest;
  int32_t longest;

  [[nodiscard]] Interval cell_at(int32_t position) const {
    const auto grown = static_cast<int32_t>(std::bit_floor<uint32_t>(position) / kCellsPerDoubling);
    const int32_t size = std::min(std::max(grown, shortest), longest);
    return {position / size * size, position / size * size + size};
  }
};

class CellTiler {
 public:
  CellTiler(const Forest& forest, const Costs& costs)
      : forest_(forest), requests_(forest.requests.list), costs_(costs), longest_(longest_cell(costs)) {}

  Tiling run() {
    for (int32_t node = 0; node < std::ssize(forest_.nodes); ++node) add_node(node);
    return std::move(tiling_);
  }

 private:
  [[nodiscard]] int32_t shortest_for(int32_t queries) const {
    const int64_t wanted = std::max<int64_t>(kShortestCell, kCellKeysPerQuery * queries);
    return static_cast<int32_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(wanted, longest_)));
  }

  [[nodiscard]] bool can_stack(const Request& request) const {
    return int64_t{request.queries} * costs_.slicing().group <= costs_.machine().invariant_request_rows;
  }

  /// A node of a table ends wherever the batch happens to fork. So it leaves its last, unfinished cell to
  /// its children. Levels are part of a request, and cut its cells.
  [[nodiscard]] Interval keys_of(const Node& node, const Grid& grid) const {
    if (!forest_.is_from_table) return node.keys;
    const bool is_leaf = node.members.size() == 1;
    return {grid.cell_at(node.keys.begin).begin, is_leaf ? node.keys.end : grid.cell_at(node.keys.end).begin};
  }

  void add_node(int32_t index) {
    const Node& node = forest_.nodes[index];
    if (node.members.size() > 1 && keys_of(node, {shortest_for(1), longest_}).empty()) return;
    std::map<int32_t, std::vector<int32_t>> by_grid;
    for (const int32_t member : forest_.members_of(node)) {
      if (!requests_[member].is_idle()) by_grid[shortest_for(requests_[member].queries)].push_back(member);
    }
    for (const auto& [shortest, members] : by_grid) {
      const Grid grid{shortest, longest_};
      const Interval keys = keys_of(node, grid);
      int32_t number = 0;
      for (int32_t position = std::max(keys.begin, node.first_key); position < keys.end; ++number) {
        const Interval cell = grid.cell_at(position).within(keys);
        add_cell(index, number, cell, members);
        position = cell.end;
      }
    }
  }

  void add_cell(int32_t node, int32_t number, Interval cell, std::span<const int32_t> members) {
    const auto add = [&](std::span<const int32_t> readers, Interval keys, bool is_stackable) {
      const int32_t stacked = costs_.machine().invariant_tile_rows / costs_.slicing().group;
      const size_t first = tiling_.tiles.size();
      add_rectangle(tiling_, forest_, node, readers, keys,
                    is_stackable ? stacked : costs_.queries_per_tile());
      for (Tile& tile : std::span(tiling_.tiles).subspan(first)) {
        tile.cell = number;
        // Otherwise a kernel's steps would begin and end with whichever queries are in the tile.
        const int32_t first_key = (keys.begin - forest_.nodes[node].origin) % forest_.requests.page_size;
        if (is_stackable) tile.keys = {first_key, first_key + keys.size()};
      }
    };
    sharers_.clear();
    for (const int32_t& member : members) {
      const Request& request = requests_[member];
      if (can_stack(request) && request.first_key <= cell.begin) {
        sharers_.push_back(member);
      } else if (request.first_key < cell.end) {
        add({&member, 1}, {std::max(cell.begin, request.first_key), cell.end}, can_stack(request));
      }
    }
    if (!sharers_.empty()) add(sharers_, cell, true);
  }

  const Forest& forest_;
  const std::vector<Request>& requests_;
  const Costs& costs_;
  int32_t longest_;
  Tiling tiling_;
  std::vector<int32_t> sharers_;  // Reused by each cell.
};

}  // namespace

int32_t longest_cell(const Costs& costs) {
  return static_cast<int32_t>(std::bit_floor<uint32_t>(costs.max_item_steps() * costs.machine().key_step));
}

int32_t most_cells(int32_t tokens) {
  const Grid finest{kShortestCell, kMaxCount};
  int32_t cells = 0;
  for (int32_t position = 0; position < tokens; position = finest.cell_at(position).end) ++cells;
  return cells;
}

Tiling tile_cells(const Forest& forest, const Costs& costs) { return CellTiler(forest, costs).run(); }

}  // namespace cascadekv::planner
