// Dense and paged attention.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>

#include "cascadekv/allocator.h"
#include "cascadekv/description.h"
#include "cascadekv/kv.h"
#include "cascadekv/tensor.h"

namespace cascadekv {

struct HeadShape {
  std::int64_t q_heads = 0;  ///< A multiple of kv_heads.
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;  ///< Of Q and K: 1 to 576.
  DType dtype = DType::float16;
  std::optional<std::int64_t> v_head_dim{};  ///< Of V and the output: 1 to 512, and by default head_dim.
};

/// The requests of one step. Query i of a request's n sits at position length - n + i.
struct Batch {
  /// An ordinary table, explicit levels from root to leaves, or unpaged keys.
  std::variant<PageTable, std::span<const Level>, Ragged> table;
  /// Queries for each request; one each by default.
  std::optional<std::span<const std::int32_t>> q_lens{};
};

enum class Share : std::uint8_t { automatic, always, off };

/// The largest batch that a plan will be updated to.
struct Capacity {
  std::int64_t requests = 0;
  std::int64_t rows = 0;
  std::int64_t table_entries = 0;  ///< The pages that the lengths cover, over all rows. Ragged: the tokens.
};

struct PlanOptions {
  bool causal = false;
  std::optional<std::int64_t> window{};      ///< A query at p sees no key before p - window + 1.
  Share share = Share::automatic;            ///< Automatic shares where the cost model says that it pays.
  std::optional<std::int64_t> num_splits{};  ///< Parts for each node's keys; by default the planner chooses.
  std::optional<DType> kv_dtype{};           ///< Of K and V; by default that of q.
  /// A request's bits depend on nothing else in the batch, nor on its page ids.
  bool batch_invariant = false;
  /// Buffers never move, so a captured CUDA graph follows `update`. q may have spare rows, up to `rows`.
  std::optional<Capacity> capacity{};
};

/// score = scale * q.k, then softcap * tanh(score / softcap), then ALiBi and the mask.
struct RunOptions {
  Layout layout = Layout::nhd;
  std::optional<double> scale{};  ///< Defaults to 1 / sqrt(dim).
  std::optional<double> softcap{};
  /// [q_heads] logits that join each row's softmax with a zero value.
  std::optional<Tensor> sinks{};
  /// [rows, M] or [rows, q_heads, M] over each request's last M keys: bool (true is visible) or additive.
  std::optional<Tensor> mask{};
  LseBase lse_base = LseBase::e;
  CacheScales scales{};
  Allocator* allocator = nullptr;  ///< Lends a CUDA run its workspace; by default the library's own does.
  /// float32 [q_heads]. A score gains slope * (key position - query position).
  std::optional<Tensor> alibi_slopes{};
};

struct Output {
  Tensor out;                   ///< [rows, q_heads, v_head_dim], in the dtype of q or float32.
  std::optional<Tensor> lse{};  ///< float32, the shape of q without `dim`.
};

/// The schedule of one step: plan once, then run for each layer.
/// Calls on one plan take effect one after another, also from several threads or streams.
class Plan {
 public:
  Plan(const Batch& batch, const HeadShape& heads, Device device, const PlanOptions& options = {},
       Stream stream = {});
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  ~Plan();

  /// q is [rows, q_heads, dim], the requests back to back. For latent attention, v_pages is a view of the
  /// leading channels of k_pages.
  KernelChoice run(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Output& output,
                   const RunOptions& options = {}, Stream stream = {});
  /// Plans another batch into the same buffers. If it throws, the plan is as it was. Without a capacity,
  /// it throws ValueError while a CUDA graph that captured `run` lives, since that would replay the old step.
  void update(const Batch& batch, Stream stream = {});
  /// An update from a table that earlier work on `stream` leaves on the plan's device, for a plan with a
  /// capacity. It does not wait: the step is planned when the stream gets there. block_table is
  /// [requests, pages] and lengths [requests], in int32 or int64. A request with no queries may have any
  /// length. A bad length or page id is a ValueError from the device's first call after that, and the plan
  /// then has no step until it is updated again.
  void queue_update(const Tensor& block_table, const Tensor& lengths,
                    std::optional<std::span<const std::int32_t>> q_lens = {}, Stream stream = {});

  /// Waits for a queued update.
  [[nodiscard]] Description describe() const;
  /// What a run of the present step asks of RunOptions::allocator, unless it is captured.
  [[nodiscard]] std::size_t run_bytes() const;
  [[nodiscard]] Device device() const;

 private:
  struct Body;
  std::unique_ptr<Body> body_;
};

/// Plans and runs in one call.
KernelChoice paged_attention(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                             const Batch& batch, const Output& output, const PlanOptions& plan_options = {},
                             const RunOptions& run_options = {}, const Placement& placement = {});

/// Attention of q [rows, q_heads, dim] to dense K and V. Every tensor but `sinks` may have a leading batch
/// axis.
KernelChoice attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& output,
                       const PlanOptions& plan_options = {}, const RunOptions& run_options = {},
                       const Placement& placement = {});

}  // namespace cascadekv
