#include "api/loaded_plan.h"

#include "api/attend_arguments.h"
#include "api/cache_view.h"

namespace cascadekv {

LoadedPlan::LoadedPlan(const Call& call, const HeadShape& shape, const PlanOptions& options)
    : heads_(checked_heads(call, shape, options)),
      options_(options),
      executor_(call.backend().create_executor(heads_)) {}

void LoadedPlan::load(const Call& call, const Batch& batch, Stream stream) {
  planner::Planned planned;
  try {
    planned = planner::make_plan(batch, options_, heads_, executor_->model(), room_);
  } catch (const ValueError& error) {
    call.fail(error.what());
  }
  if (room_) {
    check_against_arrays(call, planned.demands);
  } else if (planned.room) {
    executor_->reserve(*planned.room);
  }
  executor_->load(std::move(planned.schedule), stream);
  room_ = planned.room;
  demands_ = planned.demands;
  description_ = std::move(planned.description);
}

void LoadedPlan::check_against_arrays(const Call& call, const planner::Demands& demands) const {
  if (demands.page_size != demands_.page_size) {
    call.fail("table.page_size is ", demands.page_size, ", expected ", demands_.page_size,
              ": a plan with a capacity keeps its page size");
  }
  if (const int64_t pages = std::min(arrays_.last_pages, arrays_.captured_pages);
      demands.highest_page >= pages) {
    call.fail("the table uses page id ", demands.highest_page, ", but the plan ran with a pool of only ",
              pages, " pages");
  }
  if (demands.rows > arrays_.captured_rows) {
    call.fail("the batch has ", demands.rows, " rows, but a graph captured the plan with a q of only ",
              arrays_.captured_rows, "; capture it with as many rows as the capacity");
  }
}

void LoadedPlan::run(const AttendArguments& arguments, int64_t rows, Stream stream) {
  if (rows == 0) return;
  executor_->attend(arguments, stream);
  arrays_.last_pages = arguments.cache.pages;
  if (executor_->was_captured()) {
    arrays_.captured_pages = std::min(arrays_.captured_pages, arguments.cache.pages);
    arrays_.captured_rows = std::min(arrays_.captured_rows, rows);
  }
}

Axis LoadedPlan::rows_of(const Call& call, const Tensor& q) const {
  if (!options_.capacity || q.rank != 3) return {"rows", demands_.rows};
  if (q.shape[0] < demands_.rows || q.shape[0] > options_.capacity->rows) {
    call.fail("q has ", q.shape[0], " rows, expected from the batch's ", demands_.rows, " to the capacity's ",
              options_.capacity->rows);
  }
  return {"rows", q.shape[0]};
}

void LoadedPlan::run_paged(const Call& call, const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                           const Output& output, const RunOptions& options, Stream stream) {
  call.dtype({"k_pages", k_pages}, {heads_.kv_dtype});
  const CacheShape shape{paged_layout(call, options.layout),
                         Axis{"pages"},
                         {"page_size", demands_.page_size},
                         heads_.kv_heads,
                         heads_.qk_dim};
  const CacheView cache = cache_view(call, {"k_pages", k_pages}, {"v_pages", v_pages}, shape);
  if (demands_.highest_page >= cache.pages) {
    call.fail("the table uses page id ", demands_.highest_page, ", but k_pages has only ", cache.pages,
              " pages");
  }
  const Axis rows = rows_of(call, q);
  run(attend_arguments(call, heads_, {rows}, q, cache, output, options), rows.size, stream);
  call.finish();
}

Layout paged_layout(const Call& call, Layout layout) {
  if (layout == Layout::packed4)
    call.fail("layout is packed4, which is for dense caches; expected NHD or HND");
  return layout;
}

}  // namespace cascadekv
