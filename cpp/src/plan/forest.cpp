#include "plan/forest.h"

#include <numeric>
#include <utility>

namespace cascadekv::planner {
namespace {

/// Appends a node that holds all the keys of one request.
Node& add_leaf(Forest& forest, const PageTable& table, const Requests& requests, int32_t index) {
  const Request& request = requests.list[index];
  const auto member = static_cast<int32_t>(forest.members.size());
  forest.members.push_back(index);
  return forest.nodes.emplace_back(Node{.keys = {0, request.length},
                                        .members = {member, member + 1},
                                        .queries = request.queries,
                                        .first_key = request.first_key,
                                        .pages = table.indices.data() + table.indptr[index],
                                        .source = index});
}

/// Gives a run without pages to each request that does not already end alone, so leaves are requests.
void add_private_runs(PageTrie& trie) {
  std::vector<int32_t> users(trie.runs.size(), 0);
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

/// Appends a node for each run, depth first. Inner nodes still lack what comes from their members.
void add_runs(Forest& forest, const std::vector<PageRun>& runs, const PageTable& table,
              const Requests& requests) {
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
      add_leaf(forest, table, requests, runs[run].owner).parent = parent;
    } else {
      const auto member = static_cast<int32_t>(forest.members.size());
      forest.nodes.push_back({.parent = parent,
                              .keys = {0, runs[run].pages.end * requests.page_size},
                              .members = {member, member},
                              .first_key = kMaxCount});
    }
  }
}

void absorb(Node& parent, const Node& child) {
  parent.keys.end = std::min(parent.keys.end, child.keys.end);  // A sharer may end inside the last page.
  parent.members.end = std::max(parent.members.end, child.members.end);
  parent.queries += child.queries;
  if (child.first_key <= parent.first_key) {
    parent.first_key = child.first_key;
    parent.pages = child.pages;
    parent.source = child.source;
  }
}

void count_members(Node& node, const Requests& requests) {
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

}  // namespace

Forest flat_forest(const PageTable& table, const Requests& requests) {
  Forest forest;
  forest.nodes.reserve(requests.list.size());
  for (int32_t index = 0; index < std::ssize(requests.list); ++index) {
    if (!requests.list[index].is_idle()) add_leaf(forest, table, requests, index);
  }
  return forest;
}

Forest find_forest(const PageTable& table, const Requests& requests) {
  PageTrie trie = build_page_trie(table, requests);
  add_private_runs(trie);
  Forest forest;
  forest.nodes.reserve(trie.runs.size());
  add_runs(forest, trie.runs, table, requests);
  for (auto node = forest.nodes.rbegin(); node != forest.nodes.rend(); ++node) {
    if (node->parent != kNone) absorb(forest.nodes[node->parent], *node);
  }
  for (Node& node : forest.nodes) {
    if (node.parent != kNone) node.keys.begin = forest.nodes[node.parent].keys.end;
  }
  return forest;
}

Forest level_forest(std::span<const Level> levels, const Requests& requests, bool share) {
  Forest forest;
  forest.members.resize(requests.list.size());
  std::iota(forest.members.begin(), forest.members.end(), 0);
  std::vector<int32_t> node_above(requests.list.size(), kNone);
  for (const Level& level : levels) {
    int32_t member = 0;
    for (size_t row = 0; row < level.requests.size(); ++row) {
      const int32_t users_end = member + level.requests[row];
      while (member < users_end) {
        const int32_t parent = node_above[member];
        const int32_t begin = parent == kNone ? 0 : forest.nodes[parent].keys.end;
        const int32_t siblings_end = parent == kNone ? users_end : forest.nodes[parent].members.end;
        Node node{.parent = parent,
                  .keys = {begin, begin + level.table.lengths[row]},
                  .members = {member, share ? std::min(users_end, siblings_end) : member + 1},
                  .pages = level.table.indices.data() + level.table.indptr[row],
                  .origin = begin};
        count_members(node, requests);
        for (; member < node.members.end; ++member)
          node_above[member] = static_cast<int32_t>(forest.nodes.size());
        forest.nodes.push_back(node);
      }
    }
  }
  return forest;
}

}  // namespace cascadekv::planner
