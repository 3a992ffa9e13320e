#include "support/problem.h"

#include <numeric>

namespace cascadekv::test {

Problem Problem::normal(Scenario scenario, const HeadShape& heads, Random& random, Layout layout) {
  const int64_t rows = std::accumulate(scenario.q_lens.begin(), scenario.q_lens.end(), 0);
  const DType kv_dtype = scenario.options.kv_dtype.value_or(heads.dtype);
  Shape pool{scenario.pool_pages, scenario.page_size(), heads.kv_heads, heads.head_dim};
  if (layout == Layout::hnd) std::swap(pool[1], pool[2]);
  Shape v_pool = pool;
  v_pool[3] = heads.v_head_dim.value_or(heads.head_dim);
  Problem problem{.scenario = std::move(scenario),
                  .heads = heads,
                  .q = random.normal({rows, heads.q_heads, heads.head_dim}, heads.dtype),
                  .k = random.normal(pool, kv_dtype),
                  .v = random.normal(v_pool, kv_dtype),
                  .options = {.layout = layout}};
  const std::vector<bool> seen = problem.scenario.seen_slots();
  for (int32_t slot = 0; slot < std::ssize(seen); ++slot) {
    if (seen[slot]) continue;
    fill(problem.token(problem.k, slot), kNan);
    fill(problem.token(problem.v, slot), kNan);
  }
  return problem;
}

Tensor Problem::as_nhd(const Tensor& pages) const {
  return options.layout == Layout::hnd ? transposed(pages, 1, 2) : pages;
}

Tensor Problem::token(const Tensor& pages, int32_t slot) const {
  return select(select(as_nhd(pages), 0, slot / scenario.page_size()), 0, slot % scenario.page_size());
}

RunOptions Problem::run_options() const {
  RunOptions complete = options;
  if (mask) complete.mask = *mask;
  if (sinks) complete.sinks = *sinks;
  if (alibi_slopes) complete.alibi_slopes = *alibi_slopes;
  return complete;
}

Oracle Problem::oracle() const { return attention_oracle(scenario, q, as_nhd(k), as_nhd(v), run_options()); }

Problem Problem::on(Device device) const {
  Problem moved{scenario, heads, moved_to(q, device), moved_to(k, device), moved_to(v, device), options};
  if (mask) moved.mask = moved_to(*mask, device);
  if (sinks) moved.sinks = moved_to(*sinks, device);
  if (alibi_slopes) moved.alibi_slopes = moved_to(*alibi_slopes, device);
  return moved;
}

Result Problem::blank_result(std::optional<DType> dtype) const {
  return Result::blank({q.shape[0], q.shape[1], v.shape[3]}, dtype.value_or(q.dtype), q.device);
}

Result Problem::run_paged(std::optional<DType> out_dtype) const {
  Result result = blank_result(out_dtype);
  paged_attention(q, k, v, scenario.batch(), result.output(), scenario.options, run_options());
  return result;
}

Result Problem::run_dense() const {
  Result result = blank_result();
  attention(q, select(k, 0, 0), select(v, 0, 0), result.output(), scenario.options, run_options());
  return result;
}

}  // namespace cascadekv::test
