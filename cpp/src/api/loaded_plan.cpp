#include "api/loaded_plan.h"

#include <utility>

#include "api/attend_arguments.h"
#include "api/registry.h"
#include "contract/partials.h"
#include "plan/capacity.h"

namespace cascadekv {
namespace {

void make_each_token_a_page(CacheView& dense) {
  dense.pages = std::exchange(dense.page_size, 1);
  for (PagesView* pages : {&dense.k, &dense.v}) pages->page_stride = std::exchange(pages->slot_stride, 0);
}

}  // namespace

LoadedPlan::LoadedPlan(const Call& call, const Heads& heads, const PlanOptions& options)
    : heads_(heads),
      options_(options),
      backend_(call.backend()),
      executor_(backend_.create_executor(heads)) {}

int64_t LoadedPlan::bytes_for(int64_t partial_states) const {
  return Partials::floats_for(static_cast<int32_t>(partial_states), heads_) * int64_t{sizeof(float)};
}

Description LoadedPlan::description() const {
  if (queued_) executor_->wait_for_load();
  Description description = queued_ ? queued_->description() : description_;
  const KernelChoice kernel = executor_->kernel();
  description.kernel = kernel.family;
  description.variant = kernel.variant;
  description.workspace_bytes = bytes_for(std::max<int64_t>(description.partial_states, reserved_slots_));
  return description;
}

template <typename MakePlan>
void LoadedPlan::load_from(const Call& call, Stream stream, MakePlan make_plan) {
  report_earlier_errors(call.name(), backend_);
  planner::Planned planned;
  try {
    planned = make_plan(executor_->model());
  } catch (const ValueError& error) {
    call.fail(error.what());
  }
  if (room_) {
    check_against_arrays(call, planned.demands);
  } else if (planned.room && executor_->reserve(*planned.room)) {
    reserved_slots_ = planned.room->slots;
  }
  executor_->load(std::move(planned.schedule), stream);
  room_ = planned.room;
  demands_ = planned.demands;
  description_ = std::move(planned.description);
  queued_.reset();
}

void LoadedPlan::load(const Call& call, const Batch& batch, Stream stream) {
  load_from(call, stream, [&](const MachineModel& machine) {
    return planner::make_plan(batch, options_, heads_, machine, room_);
  });
}

void LoadedPlan::load(const Call& call, const planner::TokenTree& tree, Stream stream) {
  load_from(call, stream,
            [&](const MachineModel& machine) { return tree.plan(options_.window, heads_, machine); });
}

void LoadedPlan::queue_load(const Call& call, const BlockTableView& table,
                            std::optional<std::span<const int32_t>> q_lens, Stream stream) {
  report_earlier_errors(call.name(), backend_);
  if (!options_.capacity || !room_) call.fail("the plan has no capacity; make it with one, or call update");
  const Capacity& capacity = *options_.capacity;
  planner::Demands demands{.page_size = demands_.page_size};
  try {
    demands.rows = planner::checked_rows(capacity, table.requests, q_lens);
  } catch (const ValueError& error) {
    call.fail(error.what());
  }
  check_against_arrays(call, demands);

  auto update = std::make_shared<QueuedUpdate>(
      QueuedUpdate::Terms{
          options_, heads_, executor_->model(),
          planner::room_for_entries(*room_, capacity, int64_t{table.requests} * table.columns),
          demands.page_size, arrays_.pages(),
          q_lens ? std::vector(q_lens->begin(), q_lens->end()) : std::vector(table.requests, 1)},
      backend_.deferred_error());
  executor_->queue_load(
      table, update->terms().room, [update](const BlockTableView& on_host) { return update->plan(on_host); },
      stream);
  demands_ = demands;
  queued_ = std::move(update);
}

void LoadedPlan::check_against_arrays(const Call& call, const planner::Demands& demands) const {
  if (demands.unpaged_tokens.has_value() != demands_.unpaged_tokens.has_value()) {
    call.fail("table is ", demands.unpaged_tokens ? "Ragged" : "paged",
              ", unlike the first: a plan with a capacity keeps the form of its keys");
  }
  if (demands.page_size != demands_.page_size) {
    call.fail("table.page_size is ", demands.page_size, ", expected ", demands_.page_size,
              ": a plan with a capacity keeps its page size");
  }
  if (const auto excess = demands.excess_over(arrays_.pages())) call.fail(*excess);
  if (demands.rows > arrays_.captured_rows) {
    call.fail("the batch has ", demands.rows, " rows, but a graph captured the plan with a q of only ",
              arrays_.captured_rows, "; capture it with as many rows as the capacity");
  }
}

void LoadedPlan::check_pool(const Call& call, int64_t pages) const {
  int32_t highest_page = demands_.highest_page;
  // A queued update checks its ids against the pool of earlier runs, so only a smaller one has to wait for
  // it.
  if (queued_ && pages < queued_->terms().pool_pages) {
    executor_->wait_for_load();
    highest_page = queued_->highest_page();
  }
  if (highest_page >= pages) {
    call.fail("the table uses page id ", highest_page, ", but k_pages has only ", pages, " pages");
  }
}

KernelChoice LoadedPlan::run(AttendArguments arguments, int64_t rows, Stream stream, Allocator* allocator) {
  if (rows == 0) return {executor_->kernel().family};
  if (demands_.unpaged_tokens && demands_.page_size == 1) make_each_token_a_page(arguments.cache);
  executor_->attend(arguments, stream, allocator);
  arrays_.last_pages = arguments.cache.pages;
  if (executor_->was_captured()) {
    arrays_.captured_pages = std::min(arrays_.captured_pages, arguments.cache.pages);
    arrays_.captured_rows = std::min(arrays_.captured_rows, rows);
  }
  return executor_->kernel();
}

Axis LoadedPlan::rows_of(const Call& call, const Tensor& q) const {
  if (!options_.capacity || q.rank != 3) return {"rows", demands_.rows};
  if (q.shape[0] < demands_.rows || q.shape[0] > options_.capacity->rows) {
    call.fail("q has ", q.shape[0], " rows, expected from the batch's ", demands_.rows, " to the capacity's ",
              options_.capacity->rows);
  }
  return {"rows", q.shape[0]};
}

KernelChoice LoadedPlan::run_paged(Call& call, const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                                   const Output& output, const RunOptions& options, Stream stream) {
  call.dtype({"k_pages", k_pages}, {heads_.kv_dtype});
  CacheShape shape = pool_shape(call, options.layout, demands_.unpaged_tokens.has_value());
  if (!demands_.unpaged_tokens) shape.slots.size = demands_.page_size;
  shape.kv_heads = heads_.kv_heads;
  shape.qk_dim = heads_.qk_dim;
  shape.v_dim = heads_.v_dim;
  const CacheArgument cache(call, {"k_pages", k_pages}, Argument{"v_pages", v_pages}, options.scales, shape);
  if (demands_.unpaged_tokens > cache.format().page_size) {
    call.fail("the lengths add up to ", *demands_.unpaged_tokens, " tokens, but k_pages has only ",
              cache.format().page_size);
  }
  if (!demands_.unpaged_tokens) check_pool(call, cache.format().pages);
  const Axis rows = rows_of(call, q);
  check_attend(call, heads_, {rows}, q, output, options);
  report_earlier_errors(call.name(), backend_);
  if (queued_ && queued_->has_failed()) call.fail("the plan's queued update failed; update it again");

  Staging staging(call.device());
  const KernelChoice kernel = run(attend_arguments(staging, q, cache.view(staging), output, options),
                                  rows.size, stream, options.allocator);
  staging.finish();
  return kernel;
}

CacheShape pool_shape(const Call& call, Layout layout, bool is_unpaged) {
  if (layout == Layout::packed4)
    call.fail("layout is packed4, which is for dense caches; expected NHD or HND");
  if (is_unpaged) return {layout, std::nullopt, {"tokens"}};
  return {layout, Axis{"pages"}, {"page_size"}};
}

}  // namespace cascadekv
