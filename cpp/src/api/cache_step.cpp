// One layer of a forward pass over a cache: storing the new keys and values, and attending.
#include <limits>

#include "api/append.h"
#include "api/attend_arguments.h"
#include "api/cache_state.h"
#include "api/cache_view.h"
#include "api/views.h"

namespace cascadekv {
namespace {

/// The pool's own copies go on the default stream. Work on another stream is ordered between them.
template <typename Work>
KernelChoice ordered_with_pool(Device device, Stream stream, Work work) {
  order_streams(device, {}, stream);
  try {
    const KernelChoice kernel = work();
    order_streams(device, stream, {});
    return kernel;
  } catch (...) {
    order_streams(device, stream, {});
    throw;
  }
}

void check_is_live(const Call& call, const auto& step) {
  if (step.ended_by != nullptr)
    call.fail("the step is stale after ", step.ended_by, "; use a new one from extend");
}

void check_is_readable(const Call& call, const auto& step, int32_t layer) {
  if (step.unreadable[layer]) {
    call.fail("a sequence has tokens that an earlier step never stored in layer ", layer,
              "; truncate it to its length before that step");
  }
}

/// Trimmed pages are the first of a list, so the first page that each request reads tells.
void check_is_untrimmed(const Call& call, const PageTable& table, std::span<const int32_t> counts,
                        std::optional<int64_t> window) {
  for (size_t index = 0; index < counts.size(); ++index) {
    const int64_t first =
        window ? std::max<int64_t>(0, table.lengths[index] - counts[index] - *window + 1) : 0;
    if (counts[index] > 0 && table.indices[table.indptr[index] + first / table.page_size] == cache::kNoPage)
      call.fail("sequences[", index, "] would attend to tokens that trim has given back");
  }
}

}  // namespace

void CacheState::list_step(Step::Body& step) {
  blocks_.list_pages(step.chains, page_lists_);
  const int64_t page_size = pool_.format().page_size;
  step.lengths.clear();
  step.slots.clear();
  step.slots.reserve(step.rows);
  for (size_t index = 0; index < step.chains.size(); ++index) {
    const int32_t length = step.chains[index].length;
    const cache::PageId* pages = page_lists_.indices.data() + page_lists_.indptr[index];
    step.lengths.push_back(length);
    for (int32_t position = length - step.counts[index]; position < length; ++position) {
      step.slots.push_back(pages[position / page_size] * page_size + position % page_size);
    }
  }
  if (device_.kind == DeviceKind::vulkan && step.rows > 0) {
    step.device_slots = backend_.allocate(step.rows * sizeof(int64_t));
    backend_.copy(step.device_slots.get(), step.slots.data(), step.rows * sizeof(int64_t));
  }
  // Plans that the step before did not use are dropped.
  std::erase_if(plans_, [&](const auto& entry) { return entry.second.step < planned_step_; });
  planned_step_ = step_number_;
  step.is_listed = true;
}

LoadedPlan& CacheState::plan_for(const Call& call, Step::Body& step, const Heads& heads,
                                 std::optional<int64_t> window, Stream stream) {
  if (!step.is_listed) list_step(step);
  auto found = plans_.find({heads.q_heads, window});
  if (found == plans_.end()) {
    StepPlan added{LoadedPlan(call, heads, {.causal = true, .window = window})};
    found = plans_.emplace(std::pair(heads.q_heads, window), std::move(added)).first;
  }
  auto& [plan, loaded_step] = found->second;
  if (loaded_step != step_number_) {
    const PageTable table{page_lists_.indptr, page_lists_.indices, step.lengths, pool_.format().page_size};
    check_is_untrimmed(call, table, step.counts, window);
    plan.load(call, {table, step.counts}, stream);
    loaded_step = step_number_;
  }
  return plan;
}

KernelChoice CacheState::attend(Step::Body& step, int64_t layer_index, const Tensor& q, const Tensor& k,
                                const std::optional<Tensor>& v, const Output& output,
                                std::optional<int64_t> window, const RunOptions& options, Stream stream) {
  Call call = this->call("Step.attend");
  check_is_live(call, step);
  if (backend_.is_capturing(stream)) {
    call.fail(
        "a step cannot be captured in a CUDA graph; capture append_kv and a plan with a capacity instead");
  }
  const int32_t layer = call.within("layer", layer_index, 0, layers_ - 1);
  check_is_readable(call, step, layer);
  if (options.layout != Layout::nhd) call.fail("layout is given, but a cache has its own");
  if (v.has_value() == pool_.is_latent()) {
    call.fail(v ? "v is given for a latent cache, whose values are a part of k"
                : "v is missing, and the cache is not latent");
  }
  check_latent_scales(call, pool_.is_latent(), options.scales);

  const CacheView& format = pool_.format();
  const Axis rows{"rows", step.rows};
  call.shape({"q", q}, {rows, {"q_heads"}, {"dim", format.qk_dim}});
  const Heads heads = checked_heads(call, {q.shape[1], format.kv_heads, format.qk_dim, dtype_, format.v_dim},
                                    {.kv_dtype = format.dtype});
  check_attend(call, heads, {rows}, q, output, options);
  check_new_tokens(call, k, v, dtype_, rows, format);
  check_scale(call, "k_scale", options.scales.k, format);
  check_scale(call, "v_scale", options.scales.v, format);
  const auto k_scale = k_scales_ ? k_scales_->check(call, layer, options.scales.k) : std::nullopt;
  const auto v_scale = v_scales_ ? v_scales_->check(call, layer, options.scales.v) : std::nullopt;
  LoadedPlan& plan = plan_for(call, step, heads, window, stream);

  CacheView cache = pool_.layer(layer);
  if (k_scales_ && step.rows > 0) {
    const auto settle = [&](Float8Scales& scales, const auto& given, const Tensor& tokens, void* pages) {
      if (given) scales.set(layer, *given);
      const int64_t stored = step.stored_page_end * format.page_size;
      scales.fit(
          layer, tokens,
          Tensor::contiguous(pages, format.dtype, {stored, format.kv_heads, tokens.shape[2]}, device_));
      return scales.view(layer);
    };
    cache.k_scale = settle(*k_scales_, k_scale, k, cache.k.data);
    cache.v_scale = v_scales_ && v ? settle(*v_scales_, v_scale, *v, cache.v.data) : cache.k_scale;
  }

  Staging staging(device_);
  AppendArguments append{.cache = cache,
                         .k = rows_view(staging.input(k)),
                         .v = v ? rows_view(staging.input(*v)) : RowsView{},
                         .slots = {step.device_slots ? step.device_slots.get() : step.slots.data(), true},
                         .tokens = step.rows,
                         .has_host_slots = !step.device_slots};
  if (!v) append.cache.v_dim = 0;
  const AttendArguments attend = attend_arguments(staging, q, cache, output, options);
  const KernelChoice kernel = ordered_with_pool(device_, stream, [&] {
    if (step.rows > 0) call.backend().append(append, stream);
    return plan.run(attend, step.rows, stream, options.allocator);
  });
  staging.finish();
  step.unstored[layer] = false;
  return kernel;
}

bool CacheState::is_fitting_scales() const {
  return (k_scales_ && k_scales_->is_fitting()) || (v_scales_ && v_scales_->is_fitting());
}

void CacheState::check_scales_are_fixed(const Call& call) const {
  if (is_fitting_scales()) {
    call.fail(
        "the float8 scales are still being fitted; use attend until they are, or give the cache scales");
  }
}

StepTable CacheState::hand_over(Step::Body& step) {
  const Call call = this->call("Step.hand_over");
  check_is_live(call, step);
  check_scales_are_fixed(call);
  for (int32_t layer = 0; layer < layers_; ++layer) check_is_readable(call, step, layer);
  if (!step.is_listed) list_step(step);
  StepTable table{page_lists_.indptr, page_lists_.indices, step.lengths, step.slots};
  step.unstored.assign(layers_, false);
  return table;
}

LayerArrays CacheState::arrays(int64_t layer_index) const {
  const Call call = this->call("KVCache.arrays");
  const int32_t layer = call.within("layer", layer_index, 0, layers_ - 1);
  check_scales_are_fixed(call);
  const CacheView view = pool_.layer(layer);
  const auto pages = [&](void* data, int64_t dim) {
    return Tensor::contiguous(data, view.dtype, {view.pages, view.page_size, view.kv_heads, dim}, device_);
  };
  const Tensor keys = pages(view.k.data, view.qk_dim);
  const Tensor values = pool_.is_latent() ? keys.slice(3, 0, view.v_dim) : pages(view.v.data, view.v_dim);
  LayerArrays arrays{keys, values, {}, {}, pool_.memory(layer)};
  if (k_scales_) {
    const auto scale = [&](const Float8Scales& scales) {
      arrays.memory.push_back(scales.memory());
      float* first = static_cast<float*>(scales.memory().get()) + int64_t{layer} * view.kv_heads;
      return Tensor::contiguous(first, DType::float32, {view.kv_heads}, device_);
    };
    arrays.k_scale = scale(*k_scales_);
    arrays.v_scale = v_scales_ ? scale(*v_scales_) : arrays.k_scale;
  }
  return arrays;
}

}  // namespace cascadekv
