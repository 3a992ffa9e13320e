// The two cascade matrices of the case table: requests with one shared prefix, computed four ways.
#include <algorithm>
#include <cmath>

#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

double flops_of(const Section& cell) {
  return 4.0 * cell.integer("batch") * cell.integer("queries") *
         (cell.integer("prefix") + cell.integer("suffix")) * cell.pair("heads").first * cell.integer("dim");
}

/// The CPU takes one suffix for each batch and prefix, with as many heads as fit in a GFLOP. A cell that
/// is over 5 GFLOP with a single KV head is left out. An emulated GPU is far slower still, and
/// computes eight rows where a request has one.
std::optional<Section> subset(const Section& cell, bool is_emulated) {
  const double limit = is_emulated ? 3e8 / (cell.integer("queries") == 1 ? 8 : 1) : 5e9;
  const Section& matrix = section(cell.name);
  const auto place = [&](const char* axis) {
    return std::ranges::find(matrix.words(axis), cell.word(axis)) - matrix.words(axis).begin();
  };
  if ((place("batch") + place("prefix")) % std::ssize(matrix.words("suffix")) != place("suffix")) return {};
  Section smaller = cell;
  for (auto [q_heads, kv_heads] = cell.pair("heads"); flops_of(smaller) > limit / 5 && kv_heads % 2 == 0;) {
    q_heads /= 2;
    kv_heads /= 2;
    smaller = cell.with("heads", std::to_string(q_heads) + "/" + std::to_string(kv_heads));
  }
  return flops_of(smaller) <= limit ? std::optional(smaller) : std::nullopt;
}

class Cascade : public DeviceTest {
 protected:
  void check_routes() {
    const auto [q_heads, kv_heads] = cell().pair("heads");
    const HeadShape heads{q_heads, kv_heads, cell().integer("dim"), DType::float16};
    Scenario scenario =
        shared_prefix(cell().integer("prefix"), Integers(cell().integer("batch"), cell().integer("suffix")),
                      cell().integer("queries"), cell().integer("page_size"), random);
    scenario.options.causal = cell().integer("queries") > 1;
    const Problem problem = Problem::normal(std::move(scenario), heads, random, Layout::hnd);
    plant_dominant_keys(problem);

    Problem placed = problem.on(device);
    std::vector<Route> routes;
    for (const auto& [name, share] : {std::pair{"share=off", Share::off},
                                      {"share=always", Share::always},
                                      {"share=auto", Share::automatic}}) {
      placed.scenario.options.share = share;
      routes.push_back({name, placed.run_paged()});
    }
    routes.push_back({"dense prefix and paged suffix", run_in_two_calls(problem, placed)});
    EXPECT_TRUE(routes_match(std::move(routes), problem.oracle(),
                             Bound::per_vector(heads.dtype, heads.head_dim),
                             can_check_all(flops_of(cell()))));
  }

 private:
  /// Makes one key of the prefix, one of each suffix and one among each request's queries weigh about as
  /// much as 32k others, so a lost segment or mask is obvious. Only every other vector of q responds to
  /// them; the rest stay sensitive to the ordinary keys.
  void plant_dominant_keys(const Problem& problem) {
    constexpr double kScore = 11;
    constexpr double kResponse = 4;
    for (int64_t row = 0; row < problem.q.shape[0]; ++row) {
      for (int64_t head = 0; head < problem.heads.q_heads; ++head) {
        set(problem.q, {row, head, 0}, (row + head) % 2 == 0 ? kResponse : 0);
      }
    }
    const Table& table = problem.scenario.tables[0];
    const auto plant = [&](int32_t request, int32_t begin, int32_t end) {
      const int32_t position = random.between(begin, end - 1);
      const int32_t page = table.indices[table.indptr[request] + position / table.page_size];
      const Tensor key = problem.token(problem.k, page * table.page_size + position % table.page_size);
      fill(select(key, 1, 0), kScore / kResponse * std::sqrt(problem.heads.head_dim));
    };
    const int32_t prefix = cell().integer("prefix");
    plant(0, 0, prefix);
    for (int32_t request = 0; request < std::ssize(table.lengths); ++request) {
      plant(request, prefix, table.lengths[request]);
      plant(request, table.lengths[request] - cell().integer("queries"), table.lengths[request]);
    }
  }

  /// The prefix as a dense NHD cache on the device.
  [[nodiscard]] Buffer dense_prefix(const Problem& problem, const Tensor& pages) const {
    const Table& table = problem.scenario.tables[0];
    const int64_t prefix = cell().integer("prefix");
    const Buffer dense({prefix, problem.heads.kv_heads, problem.heads.head_dim}, pages.dtype);
    const int64_t bytes = problem.heads.head_dim * size_of(pages.dtype);
    for (int64_t position = 0; position < prefix; ++position) {
      const int64_t page = table.indices[position / table.page_size];
      for (int64_t head = 0; head < problem.heads.kv_heads; ++head) {
        std::copy_n(address(pages, {page, head, position % table.page_size}), bytes,
                    address(dense, {position, head}));
      }
    }
    return moved_to(dense, device);
  }

  [[nodiscard]] Result run_in_two_calls(const Problem& problem, Problem placed) const {
    const Result shared = placed.blank_result(DType::float32);
    attention(placed.q, dense_prefix(problem, problem.k), dense_prefix(problem, problem.v), shared.output());

    const Table& whole = problem.scenario.tables[0];
    const int32_t prefix = cell().integer("prefix");
    Table suffixes{.page_size = whole.page_size};
    for (size_t request = 0; request < whole.lengths.size(); ++request) {
      suffixes.add({whole.indices.begin() + whole.indptr[request] + prefix / whole.page_size,
                    whole.indices.begin() + whole.indptr[request + 1]},
                   whole.lengths[request] - prefix);
    }
    placed.scenario.tables = {suffixes};
    Result result = placed.run_paged();
    merge_state_in_place(result.state(), shared.state());
    return result;
  }
};

using CascadeDecode = Cascade;
CASCADEKV_INSTANTIATE(Matrix, CascadeDecode, matrix_on_each_device("cascade_decode", subset));
TEST_P(CascadeDecode, FourRoutes) { check_routes(); }

using CascadeAppend = Cascade;
CASCADEKV_INSTANTIATE(Matrix, CascadeAppend, matrix_on_each_device("cascade_append", subset));
TEST_P(CascadeAppend, FourRoutes) { check_routes(); }

}  // namespace
}  // namespace cascadekv::test
