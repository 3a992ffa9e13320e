#include "plan/forest.h"

#include <numeric>
#include <utility>

namespace cascadekv::planner {
namespace {

/// Appends a node that holds all the keys of one request.
Node& add_leaf(Forest& forest, const PageTable& table, int32_t index) {
  const Request& request = forest.requests.list[index];
  const auto member = static_cast<int32_t>(forest.members.size());
  forest.members.push_back(index);
  return forest.nodes.emplace_back(Node{.keys = {0, request.length},
                                        .members = {member, member + 1},
                                        .queries = request.queries,
                                        .first_key = request.first_key,
                                        .pages = table.indices.data() + table.indptr[index],
                                        .source = index});
}

void add_unshared_requests(Forest& forest, const PageTable& table) {
  const std::vector<Request>& requests = forest.requests.list;
  forest.nodes.reserve(requests.size());
  for (int32_t index = 0; index < std::ssize(requests); ++index) {
    if (!requests[index].is_idle()) add_leaf(forest, table, index);
  }
}

/// Gives an empty run to each request that ends in a shared one, so that each leaf is one request.
void add_private_runs(PageTrie& trie) {
  std::vector<int32_t> users(trie.runs.size(), 0);  // Children, and requests that end there.
  for (const PageRun& run : trie.runs) {
    if (run.parent != kNone) ++users[run.parent];
  }
  for (const int32_t run : trie.last_runs) {
    if (run != kNone) ++users[run];
  }
  for (int32_t request = 0; request < std::ssize(trie.last_runs); ++request) {
    const int32_t run = trie.last_runs[request];
    if (run != kNone && users[run] > 1) trie.runs.push_back({run, {}, request});
  }
}

/// Appends a node for each run, depth first. Inner nodes are left for complete_inner_nodes.
void add_runs(Forest& forest, const std::vector<PageRun>& runs, const PageTable& table) {
  const auto count = static_cast<int32_t>(runs.size());
  std::vector<int32_t> first_child(count, kNone);
  std::vector<int32_t> next_sibling(count, kNone);
  int32_t first_root = kNone;
  for (int32_t run = count - 1; run >= 0; --run) {
    int32_t& head = runs[run].parent == kNone ? first_root : first_child[runs[run].parent];
    next_sibling[run] = std::exchange(head, run);
  }

  struct Visit {
    int32_t run;
    int32_t parent_node;
  };
  std::vector<Visit> pending{{first_root, kNone}};
  while (!pending.empty()) {
    const auto [run, parent] = pending.back();
    pending.pop_back();
    if (run == kNone) continue;
    pending.push_back({next_sibling[run], parent});
    pending.push_back({first_child[run], static_cast<int32_t>(forest.nodes.size())});
    if (first_child[run] == kNone) {
      add_leaf(forest, table, runs[run].owner).parent = parent;
    } else {
      const auto member = static_cast<int32_t>(forest.members.size());
      forest.nodes.push_back({.parent = parent,
                              .keys = {0, runs[run].pages.end * forest.requests.page_size},
                              .members = {member, member},
                              .first_key = kMaxCount});
    }
  }
}

/// Sums up each inner node from its children, and then makes each node begin where its parent ends.
void complete_inner_nodes(std::vector<Node>& nodes) {
  for (auto child = nodes.rbegin(); child != nodes.rend(); ++child) {
    if (child->parent == kNone) continue;
    Node& parent = nodes[child->parent];
    parent.keys.end = std::min(parent.keys.end, child->keys.end);  // A member may end inside the last page.
    parent.members.end = std::max(parent.members.end, child->members.end);
    parent.queries += child->queries;
    if (child->first_key <= parent.first_key) {
      parent.first_key = child->first_key;
      parent.pages = child->pages;
      parent.source = child->source;
    }
  }
  for (Node& node : nodes) node.keys.begin = node.parent == kNone ? 0 : nodes[node.parent].keys.end;
}

void add_shared_prefixes(Forest& forest, const PageTable& table) {
  PageTrie trie = build_page_trie(table, forest.requests);
  add_private_runs(trie);
  forest.nodes.reserve(trie.runs.size());
  add_runs(forest, trie.runs, table);
  complete_inner_nodes(forest.nodes);
}

/// Sets what a level's node takes from its members, which are numbered as the requests are.
void sum_up_members(Node& node, const Requests& requests) {
  node.first_key = kMaxCount;
  for (int32_t member = node.members.begin; member < node.members.end; ++member) {
    const Request& request = requests.list[member];
    node.queries += request.queries;
    if (request.first_key < node.first_key) {
      node.first_key = request.first_key;
      node.source = member;
    }
  }
}

/// A row of a level becomes one node under each parent that its requests have, or unless `share`, one node
/// for each request.
void add_levels(Forest& forest, std::span<const Level> levels, bool share) {
  forest.members.resize(forest.requests.list.size());
  std::iota(forest.members.begin(), forest.members.end(), 0);
  std::vector<int32_t> node_above(forest.members.size(), kNone);
  for (const Level& level : levels) {
    int32_t member = 0;
    for (size_t row = 0; row < level.requests.size(); ++row) {
      const int32_t row_end = member + level.requests[row];
      while (member < row_end) {
        const int32_t parent = node_above[member];
        const int32_t begin = parent == kNone ? 0 : forest.nodes[parent].keys.end;
        const int32_t parent_end = parent == kNone ? row_end : forest.nodes[parent].members.end;
        Node node{.parent = parent,
                  .keys = {begin, begin + level.table.lengths[row]},
                  .members = {member, share ? std::min(row_end, parent_end) : member + 1},
                  .pages = level.table.indices.data() + level.table.indptr[row],
                  .origin = begin};
        sum_up_members(node, forest.requests);
        for (; member < node.members.end; ++member) {
          node_above[member] = static_cast<int32_t>(forest.nodes.size());
        }
        forest.nodes.push_back(node);
      }
    }
  }
}

bool is_leaf(const Forest& forest, int32_t index) {
  return index + 1 == std::ssize(forest.nodes) || forest.nodes[index + 1].parent != index;
}

/// Appends a copy of node `index` for `members`, under the copy `parent`, and returns its index.
int32_t copy_node(DividedForest& divided, const Forest& forest, int32_t index, Interval members,
                  int32_t parent) {
  std::vector<Node>& copies = divided.forest.nodes;
  Node node = forest.nodes[index];
  node.members = members;
  node.parent = parent;
  if (!is_leaf(forest, index)) {
    node.queries = 0;
    node.first_key = kMaxCount;
  }
  // An only child replaces its parent, which is the last node copied.
  if (parent != kNone && copies[parent].members.size() == members.size()) {
    node.parent = copies.back().parent;
    copies.pop_back();
    divided.originals.pop_back();
  }
  copies.push_back(node);
  divided.originals.push_back(index);
  return static_cast<int32_t>(copies.size()) - 1;
}

/// Appends copies of the nodes that have members in `group`. In depth-first order, those are the ancestors of
/// node `first` and then the nodes from `first` on. Returns the next group's `first`.
int32_t copy_group(DividedForest& divided, const Forest& forest, Interval group, int32_t first,
                   std::vector<int32_t>& copy_of) {
  const auto copy = [&](int32_t index) {
    const Node& node = forest.nodes[index];
    copy_of[index] = copy_node(divided, forest, index, node.members.within(group),
                               node.parent == kNone ? kNone : copy_of[node.parent]);
  };

  std::vector<int32_t> ancestors;
  for (int32_t at = forest.nodes[first].parent; at != kNone; at = forest.nodes[at].parent) {
    ancestors.push_back(at);
  }
  std::ranges::reverse(ancestors);
  std::ranges::for_each(ancestors, copy);
  int32_t next = first;
  while (next < std::ssize(forest.nodes) && forest.nodes[next].members.begin < group.end) copy(next++);
  return next;
}

}  // namespace

Forest make_forest(const Batch& batch, const PlanOptions& options) {
  const auto* table = std::get_if<PageTable>(&batch.table);
  const bool share = options.share != Share::off;
  Forest forest{.requests = read_requests(batch, options), .is_from_table = table != nullptr};
  if (table == nullptr) {
    add_levels(forest, std::get<std::span<const Level>>(batch.table), share);
  } else if (share) {
    add_shared_prefixes(forest, *table);
  } else {
    add_unshared_requests(forest, *table);
  }
  return forest;
}

DividedForest divide_forest(const Forest& forest, int32_t group_queries) {
  DividedForest divided{{.requests = forest.requests, .members = forest.members, .is_from_table = true}, {}};
  const auto members = static_cast<int32_t>(forest.members.size());
  std::vector<int32_t> copy_of(forest.nodes.size(), kNone);
  int32_t first_node = 0;
  for (Interval group; group.begin < members; group.begin = group.end) {
    for (int32_t queries = 0; group.end < members && queries < group_queries; ++group.end) {
      queries += forest.requests.list[forest.members[group.end]].queries;
    }
    first_node = copy_group(divided, forest, group, first_node, copy_of);
  }
  complete_inner_nodes(divided.forest.nodes);
  return divided;
}

DividedForest set_apart(const Forest& forest, int32_t fewest_queries) {
  DividedForest divided{{.requests = forest.requests, .is_from_table = true}, {}};
  std::vector<int32_t>& members = divided.forest.members;
  std::vector<int32_t> staying_before{0};
  for (const int32_t member : forest.members) {
    if (forest.requests.list[member].queries < fewest_queries) members.push_back(member);
    staying_before.push_back(static_cast<int32_t>(members.size()));
  }
  std::vector<int32_t> copy_of(forest.nodes.size(), kNone);
  std::vector<int32_t> leaving;
  for (int32_t index = 0; index < std::ssize(forest.nodes); ++index) {
    const Node& node = forest.nodes[index];
    const Interval staying{staying_before[node.members.begin], staying_before[node.members.end]};
    if (!staying.empty()) {
      copy_of[index] =
          copy_node(divided, forest, index, staying, node.parent == kNone ? kNone : copy_of[node.parent]);
    } else if (is_leaf(forest, index)) {
      leaving.push_back(index);
    }
  }
  for (const int32_t leaf : leaving) {
    const auto place = static_cast<int32_t>(members.size());
    members.push_back(forest.members[forest.nodes[leaf].members.begin]);
    copy_node(divided, forest, leaf, {place, place + 1}, kNone);
  }
  complete_inner_nodes(divided.forest.nodes);
  return divided;
}

}  // namespace cascadekv::planner
