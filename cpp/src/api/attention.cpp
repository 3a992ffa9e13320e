#include "cascadekv/attention.h"

#include <mutex>
#include <numeric>

#include "api/attend_arguments.h"
#include "api/cache_view.h"
#include "api/fork_safe_mutex.h"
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
      : device(call.device()), plan(call, checked_heads(call, shape, options), options) {}

  Device device;
  ForkSafeMutex mutex;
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

KernelChoice Plan::run(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Output& output,
                       const RunOptions& options, Stream stream) {
  Call call("Plan.run", body_->device, "the plan");
  const std::scoped_lock lock(body_->mutex);
  return body_->plan.run_paged(call, q, k_pages, v_pages, output, options, stream);
}

void Plan::update(const Batch& batch, Stream stream) {
  const std::scoped_lock lock(body_->mutex);
  body_->plan.load({"Plan.update", body_->device, "the plan"}, batch, stream);
}

void Plan::queue_update(const Tensor& block_table, const Tensor& lengths,
                        std::optional<std::span<const int32_t>> q_lens, Stream stream) {
  Call call("Plan.queue_update", body_->device, "the plan");
  const std::scoped_lock lock(body_->mutex);
  body_->plan.queue_load(call, checked_block_table(call, block_table, lengths), q_lens, stream);
}

Description Plan::describe() const {
  const std::scoped_lock lock(body_->mutex);
  return body_->plan.description();
}

std::size_t Plan::run_bytes() const {
  const std::scoped_lock lock(body_->mutex);
  return body_->plan.run_bytes();
}

Device Plan::device() const { return body_->device; }

KernelChoice paged_attention(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                             const Batch& batch, const Output& output, const PlanOptions& plan_options,
                             const RunOptions& run_options, const Placement& placement) {
  Call call("paged_attention", {"q", q}, placement);
  call.floating({"q", q});
  call.input({"q", q}, {{"rows"}, {"q_heads"}, {"dim"}});
  const CacheArgument cache(
      call, {"k_pages", k_pages}, Argument{"v_pages", v_pages}, run_options.scales,
      pool_shape(call, run_options.layout, std::holds_alternative<Ragged>(batch.table)));
  const PlanOptions options = noticing_float8(plan_options, k_pages);
  const HeadShape shape{q.shape[1], cache.format().kv_heads, q.shape[2], q.dtype, cache.format().v_dim};
  LoadedPlan plan(call, checked_heads(call, shape, options), options);
  plan.load(call, batch, placement.stream);
  return plan.run_paged(call, q, k_pages, v_pages, output, run_options, placement.stream);
}

KernelChoice attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& output,
                       const PlanOptions& plan_options, const RunOptions& run_options,
                       const Placement& placement) {
  Call call("attention", {"q", q}, placement);
  const bool is_batched = q.rank >= 4;
  const int first = is_batched ? 1 : 0;
  call.floating({"q", q});
  call.input({"q", q}, (is_batched ? Axes{{"batch"}} : Axes{}).then({{"rows"}, {"q_heads"}, {"dim"}}));
  const Axis batch{"batch", is_batched ? call.extent({"q", q}, 0) : 1};
  const int32_t rows = call.extent({"q", q}, first);
  const int64_t dim = q.shape[first + 2];
  const PlanOptions options = noticing_float8(plan_options, k);
  call.dtype({"k", k}, {options.kv_dtype.value_or(q.dtype)});
  const CacheArgument cache(
      call, {"k", k}, Argument{"v", v}, run_options.scales,
      {run_options.layout, is_batched ? std::optional(batch) : std::nullopt, {"tokens"}, Axis::kAny, dim});
  const int64_t tokens = cache.format().page_size;
  const Heads heads = checked_heads(
      call, {q.shape[first + 1], cache.format().kv_heads, dim, q.dtype, cache.format().v_dim}, options);
  check_attend(call, heads, (is_batched ? Axes{batch} : Axes{}).then({{"rows", rows}}), q, output,
               run_options);

  // Each batch entry is one page, so 0, 1, 2, ... serves as both indptr and indices.
  std::vector<int32_t> counting(batch.size + 1);
  std::iota(counting.begin(), counting.end(), 0);
  const std::vector<int32_t> lengths(batch.size, static_cast<int32_t>(tokens));
  const std::vector<int32_t> q_lens(batch.size, rows);
  const PageTable table{counting, counting, lengths, std::max<int64_t>(1, tokens)};
  LoadedPlan plan(call, heads, options);
  plan.load(call, {table, q_lens}, placement.stream);

  Staging staging(call.device());
  const KernelChoice kernel = plan.run(attend_arguments(staging, q, cache.view(staging), output, run_options),
                                       batch.size * rows, placement.stream, run_options.allocator);
  staging.finish();
  return kernel;
}

}  // namespace cascadekv
