// A paged KV cache whose sequences fork from one another, and share the pages that they have in common.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cascadekv/allocator.h"
#include "cascadekv/attention.h"

namespace cascadekv {

struct CacheOptions {
  std::int64_t layers = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  DType dtype = DType::float16;  ///< Of q, k and v.
  std::int64_t page_size = 16;
  /// The pool starts with `min_pages`, and grows and shrinks between the two. If they are equal it never
  /// moves.
  std::int64_t min_pages = 0;
  std::optional<std::int64_t> max_pages{};
  std::optional<DType> kv_dtype{};  ///< float8_e4m3fn, or by default `dtype`.
  /// For float8: a number, or float32 [layers] or [layers, kv_heads] on any device. Without one, a layer
  /// takes the scale that its first `attend` is given, or else fits one for each head to its first tokens.
  CacheScales scales{};
  std::shared_ptr<Allocator> allocator{};    ///< For a CUDA pool; by default the library's own.
  std::optional<std::int64_t> v_head_dim{};  ///< By default head_dim.
  /// V is the first v_head_dim channels of K, which is stored once. In float8 both have K's scale.
  bool latent = false;
};

/// One page spans all layers.
struct PageCounts {
  std::int64_t used;       ///< Held by some sequence.
  std::int64_t saved;      ///< How many more the sequences would hold if they shared none.
  std::int64_t cached;     ///< Remembered, and held by no sequence.
  std::int64_t allocated;  ///< The size of the pool.
};

/// One layer of the pool. The tensors are the cache's own until the pool moves.
struct LayerArrays {
  Tensor k_pages;                 ///< [pages, page_size, kv_heads, dim]
  Tensor v_pages;                 ///< Of a latent cache: a view of k_pages.
  std::optional<Tensor> k_scale;  ///< For float8: float32 [kv_heads].
  std::optional<Tensor> v_scale;
  std::vector<std::shared_ptr<void>> memory;  ///< Keeps the tensors' memory allocated.
};

/// Where a step's tokens lie in the pool, in host memory.
struct StepTable {
  /// The fields of a PageTable with a row for each sequence. The row of one with no new token is empty.
  std::vector<std::int32_t> indptr;
  std::vector<std::int32_t> indices;
  std::vector<std::int32_t> lengths;
  std::vector<std::int64_t> slots;  ///< Of the new tokens, for append_kv.
};

class CacheState;

/// The tokens of one sequence. Destroying the handle frees them.
class Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  /// Empty once the sequence has been freed, or its cache destroyed.
  [[nodiscard]] std::optional<std::int64_t> length() const;
  /// KVCache::fork, for one child.
  [[nodiscard]] Sequence fork() const;

 private:
  friend class CacheState;
  struct Handle;
  explicit Sequence(std::unique_ptr<Handle> handle);

  std::unique_ptr<Handle> handle_;
};

/// The new tokens that KVCache::extend reserved. It lasts until the next `extend` or `trim`, or until one of
/// its sequences is given to `fork`, `truncate`, `free` or `remember`.
class Step {
 public:
  /// Stores k and v [rows, kv_heads, dim] in one layer, then attends causally with q [rows, q_heads, dim].
  /// The rows are the new tokens, sequence after sequence. It cannot be captured in a CUDA graph.
  /// A latent cache takes no v.
  KernelChoice attend(std::int64_t layer, const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                      const Output& output, std::optional<std::int64_t> window = {},
                      const RunOptions& options = {}, Stream stream = {});
  /// For a caller that runs append_kv and a plan on KVCache::arrays, as a CUDA graph must. The new tokens
  /// then count as stored in every layer.
  StepTable hand_over();
  /// The dim of `attend`'s output.
  [[nodiscard]] std::int64_t v_head_dim() const;

 private:
  friend class CacheState;
  struct Body;

  std::shared_ptr<CacheState> cache_;
  std::shared_ptr<Body> body_;
};

/// Every call is atomic: if it throws, all sequences are as they were. Calls from several threads take turns.
class KVCache {
 public:
  KVCache(const CacheOptions& options, Device device);

  /// An empty sequence, or one that holds the longest remembered prefix of `tokens`, in whole pages.
  Sequence create(std::span<const std::int32_t> tokens = {});
  /// Copies nothing. A shared, partly filled last page is copied when a sequence extends into it.
  std::vector<Sequence> fork(const Sequence& sequence, std::int64_t n);
  /// Includes the tokens that `extend` has reserved.
  [[nodiscard]] std::int64_t length(const Sequence& sequence) const;
  void truncate(Sequence& sequence, std::int64_t length);
  void free(Sequence& sequence);
  /// For layers that all attend within `window`: gives back the pages that no sequence's next token will see.
  /// A sequence that has lost pages cannot attend or be truncated to them, and `remember` leaves it out.
  void trim(std::int64_t window);

  /// Reserves counts[i] new tokens in sequences[i]. Throws MemoryError if they do not fit.
  Step extend(std::span<Sequence* const> sequences, std::span<const std::int32_t> counts);
  /// Grows the pool at once, so that `pages` more pages fit without another move.
  void reserve(std::int64_t pages);

  /// Indexes the sequence's whole pages by `tokens`, the ids of its first tokens. They then outlive it, until
  /// their room is needed: the least recently used go first.
  void remember(const Sequence& sequence, std::span<const std::int32_t> tokens);
  /// Empties that index, as is due when the model changes.
  void forget();

  /// Throws ValueError while float8 scales are being fitted.
  [[nodiscard]] LayerArrays arrays(std::int64_t layer) const;
  /// Rises whenever the pool is allocated, grows or shrinks, which leaves the earlier `arrays` behind.
  [[nodiscard]] std::int64_t pool_moves() const;
  /// Whether `attend` may still change a float8 scale.
  [[nodiscard]] bool is_fitting_scales() const;

  [[nodiscard]] PageCounts pages() const;
  [[nodiscard]] Device device() const;

 private:
  std::shared_ptr<CacheState> state_;
};

}  // namespace cascadekv
