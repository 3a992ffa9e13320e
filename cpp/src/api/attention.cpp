#include "cascadekv/attention.h"

#include <mutex>
#include <numeric>

#include "api/attend_arguments.h"
#include "api/cache_view.h"
#include "api/loaded_plan.h"

namespace cascadekv {
namespace {

/// A float8 cache cannot be mistaken for one of q's dtype, so the one-shot calls need not be told of it.
PlanOptions noticing_float8(PlanOptions options, const Tensor& k) {
  if (!options.kv_dtype && k.dtype == DType::float8_e4m3fn) options.kv_dtype = k.dtype;
  return options;
}

}  // namespace

struct Plan::Body {
  Body(const Call& call, const HeadShape& shape, const PlanOptions& options)
      : device(call.device()), plan(call, shape, options) {}

  Device device;
  std::mutex mutex;
  LoadedPlan plan;
};

Plan::Plan(const Batch& batch, const HeadShape& heads, Device device, const PlanOptions& options,
           Stream stream) {
  const Call call("plan", resolve_for("plan", device), "the plan");
  body_ = std::make_unique<Body>(call, heads, options);
  body_->plan.load(call, batch, stream);
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

void Plan::run(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Output& output,
               const RunOptions& options, Stream stream) {
  const std::scoped_lock lock(body_->mutex);
  body_->plan.run_paged({"Plan.run", body_->device, "the plan"}, q, k_pages, v_pages, output, options,
                        stream);
}

void Plan::update(const Batch& batch, Stream stream) {
  const std::scoped_lock lock(body_->mutex);
  body_->plan.load({"Plan.update", body_->device, "the plan"}, batch, stream);
}

Description Plan::describe() const {
  const std::scoped_lock lock(body_->mutex);
  return body_->plan.description();
}

Device Plan::device() const { return body_->device; }

void paged_attention(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Batch& batch,
                     const Output& output, const PlanOptions& plan_options, const RunOptions& run_options,
                     const Placement& placement) {
  const Call call("paged_attention", {"q", q}, placement);
  call.floating({"q", q});
  call.input({"q", q}, {{"rows"}, {"q_heads"}, {"dim"}});
  const CacheView cache = cache_view(call, {"k_pages", k_pages}, {"v_pages", v_pages},
                                     {paged_layout(call, run_options.layout), Axis{"pages"}, {"page_size"}});
  LoadedPlan plan(call, {q.shape[1], cache.kv_heads, q.shape[2], q.dtype},
                  noticing_float8(plan_options, k_pages));
  plan.load(call, batch, placement.stream);
  plan.run_paged(call, q, k_pages, v_pages, output, run_options, placement.stream);
}

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& output,
               const PlanOptions& plan_options, const RunOptions& run_options, const Placement& placement) {
  const Call call("attention", {"q", q}, placement);
  const bool is_batched = q.rank >= 4;
  const int first = is_batched ? 1 : 0;
  call.floating({"q", q});
  call.input({"q", q}, (is_batched ? Axes{{"batch"}} : Axes{}).then({{"rows"}, {"q_heads"}, {"dim"}}));
  const Axis batch{"batch", is_batched ? call.extent({"q", q}, 0) : 1};
  const int32_t rows = call.extent({"q", q}, first);
  const int64_t dim = q.shape[first + 2];
  const PlanOptions options = noticing_float8(plan_options, k);
  call.dtype({"k", k}, {options.kv_dtype.value_or(q.dtype)});
  const CacheView cache = cache_view(
      call, {"k", k}, {"v", v},
      {run_options.layout, is_batched ? std::optional(batch) : std::nullopt, {"tokens"}, Axis::kAny, dim});
  LoadedPlan plan(call, {q.shape[first + 1], cache.kv_heads, dim, q.dtype}, options);
  const AttendArguments arguments =
      attend_arguments(call, plan.heads(), (is_batched ? Axes{batch} : Axes{}).then({{"rows", rows}}), q,
                       cache, output, run_options);

  // Each batch entry is one page, so 0, 1, 2, ... serves as both indptr and indices.
  std::vector<int32_t> counting(batch.size + 1);
  std::iota(counting.begin(), counting.end(), 0);
  const std::vector<int32_t> lengths(batch.size, static_cast<int32_t>(cache.page_size));
  const std::vector<int32_t> q_lens(batch.size, rows);
  const PageTable table{counting, counting, lengths, std::max<int64_t>(1, cache.page_size)};
  plan.load(call, {table, q_lens}, placement.stream);
  plan.run(arguments, batch.size * rows, placement.stream);
  call.finish();
}

}  // namespace cascadekv
