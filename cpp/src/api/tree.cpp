#include "cascadekv/tree.h"

#include <list>
#include <mutex>

#include "api/attend_arguments.h"
#include "api/fork_safe_mutex.h"
#include "api/loaded_plan.h"
#include "api/views.h"

namespace cascadekv {

/// A tree, and the plans that it has on each device. Its calls take turns.
class TreeState {
 public:
  explicit TreeState(planner::TokenTree shape) : shape(std::move(shape)) {}
  static TreeState& of(const Tree& tree) { return *tree.state_; }

  LoadedPlan& forward(const Call& call, const Heads& heads, std::optional<int64_t> window, Stream stream) {
    for (Forward& known : forwards_) {
      if (known.device == call.device() && known.plan.heads() == heads && known.window == window)
        return known.plan;
    }
    LoadedPlan plan(call, heads, {.causal = true, .window = window});
    plan.load(call, shape, stream);
    forwards_.push_back({call.device(), window, std::move(plan)});
    return forwards_.back().plan;
  }

  BackwardExecutor& backward(const Call& call) {
    for (const Backward& known : backwards_) {
      if (known.device == call.device()) return *known.executor;
    }
    auto executor = call.backend().create_backward(shape.depth_first_tokens());
    if (!executor)
      call.fail(call.device().name(), " has no backward pass, expected arrays on the CPU or CUDA");
    backwards_.push_back({call.device(), std::move(executor)});
    return *backwards_.back().executor;
  }

  const planner::TokenTree shape;
  ForkSafeMutex mutex;

 private:
  struct Forward {
    Device device;
    std::optional<int64_t> window;
    LoadedPlan plan;
  };
  struct Backward {
    Device device;
    std::unique_ptr<BackwardExecutor> executor;
  };

  std::list<Forward> forwards_;
  std::list<Backward> backwards_;
};

namespace {

RunOptions run_options(const TreeOptions& options) {
  return {.scale = options.scale, .softcap = options.softcap, .sinks = options.sinks};
}

CacheArgument checked_keys(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, Axis tokens) {
  static const CacheScales no_scales;
  call.floating({"q", q});
  call.input({"q", q}, {tokens, {"q_heads"}, {"dim"}});
  call.dtype({"k", k}, {q.dtype});
  return {call,
          {"k", k},
          Argument{"v", v},
          no_scales,
          {Layout::nhd, std::nullopt, tokens, Axis::kAny, q.shape[2]}};
}

Heads heads_of(const Call& call, const Tensor& q, const CacheView& keys) {
  return checked_heads(call, {q.shape[1], keys.kv_heads, keys.qk_dim, q.dtype, keys.v_dim}, {});
}

Axes shape_of(const Tensor& rows) {
  return {{"tokens", rows.shape[0]}, {"heads", rows.shape[1]}, {"dim", rows.shape[2]}};
}

RowsView by_head(const std::optional<Tensor>& vector) {
  return vector ? RowsView{.data = vector->data, .head_stride = 1, .dtype = vector->dtype} : RowsView{};
}

}  // namespace

Tree::Tree(std::span<const std::int32_t> lengths, std::span<const std::int32_t> parents) {
  try {
    state_ = std::make_shared<TreeState>(planner::TokenTree(lengths, parents));
  } catch (const ValueError& error) {
    throw ValueError(text("Tree: ", error.what()));
  }
}

std::vector<std::int32_t> Tree::positions() const { return state_->shape.positions(); }

KernelChoice tree_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tree& tree,
                            const Output& output, const TreeOptions& options, const Placement& placement) {
  Call call("tree_attention", {"q", q}, placement);
  TreeState& plans = TreeState::of(tree);
  const Axis tokens{"tokens", plans.shape.tokens()};
  const CacheArgument keys = checked_keys(call, q, k, v, tokens);
  const Heads heads = heads_of(call, q, keys.format());
  const RunOptions run = run_options(options);
  check_attend(call, heads, {tokens}, q, output, run);

  const std::scoped_lock lock(plans.mutex);
  LoadedPlan& plan = plans.forward(call, heads, options.window, placement.stream);
  Staging staging(call.device());
  const KernelChoice kernel = plan.run(attend_arguments(staging, q, keys.view(staging), output, run),
                                       tokens.size, placement.stream, options.allocator);
  staging.finish();
  return kernel;
}

KernelChoice tree_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tree& tree,
                                     const State& state, const Output& grad_output,
                                     const Gradients& gradients, const TreeOptions& options,
                                     const Placement& placement) {
  Call call("tree_attention_backward", {"q", q}, placement);
  TreeState& plans = TreeState::of(tree);
  const Axis tokens{"tokens", plans.shape.tokens()};
  const Heads heads = heads_of(call, q, checked_keys(call, q, k, v, tokens).format());
  const Axes row_heads{tokens, {"q_heads", heads.q_heads}};
  const auto check_state = [&](Argument out, std::string_view lse_name, const Tensor* lse) {
    call.dtype(out, {q.dtype, DType::float32});
    call.input(out, row_heads.then({{"dim", heads.v_dim}}));
    if (lse == nullptr) return;
    call.dtype({lse_name, *lse}, {DType::float32});
    call.input({lse_name, *lse}, row_heads);
  };
  const auto check_gradient = [&](Argument gradient, const Tensor& input, const Axes& axes) {
    call.dtype(gradient, {input.dtype, DType::float32});
    call.output(gradient, axes);
  };
  check_state({"state.out", state.out}, "state.lse", &state.lse);
  check_state({"grad_out", grad_output.out}, "grad_lse", grad_output.lse ? &*grad_output.lse : nullptr);
  check_logit_options(call, heads, run_options(options));
  check_gradient({"gradients.q", gradients.q}, q, shape_of(q));
  check_gradient({"gradients.k", gradients.k}, k, shape_of(k));
  check_gradient({"gradients.v", gradients.v}, v, shape_of(v));
  if (gradients.sinks) {
    if (!options.sinks) call.fail("gradients.sinks is given without sinks");
    check_gradient({"gradients.sinks", *gradients.sinks}, *options.sinks, {{"q_heads", heads.q_heads}});
  }
  if (options.window && *options.window < 1) call.fail("window is ", *options.window, ", expected >= 1");
  if (call.backend().is_capturing(placement.stream)) call.fail("a CUDA graph cannot capture a backward pass");

  const BackwardArguments arguments{
      .heads = heads,
      .window = static_cast<int32_t>(std::min<int64_t>(options.window.value_or(kMaxCount), kMaxCount)),
      .scale = scale_of(options.scale, heads.qk_dim),
      .softcap = static_cast<float>(options.softcap.value_or(0)),
      .is_deterministic = options.deterministic,
      .q = rows_view(q),
      .k = rows_view(k),
      .v = rows_view(v),
      .sinks = by_head(options.sinks),
      .state = {rows_view(state.out), rows_view(state.lse)},
      .grad_state = {rows_view(grad_output.out), grad_output.lse ? rows_view(*grad_output.lse) : RowsView{}},
      .grad_q = rows_view(gradients.q),
      .grad_k = rows_view(gradients.k),
      .grad_v = rows_view(gradients.v),
      .grad_sinks = by_head(gradients.sinks)};
  const std::scoped_lock lock(plans.mutex);
  return plans.backward(call).run(arguments, placement.stream, options.allocator);
}

}  // namespace cascadekv
