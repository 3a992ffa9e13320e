// What a KVCache and its steps share. cache_state.cpp has the sequences and the pool's size, and
// cache_step.cpp the forward pass.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "api/float8_scales.h"
#include "api/fork_safe_mutex.h"
#include "api/loaded_plan.h"
#include "cache/block_manager.h"
#include "cache/pool.h"
#include "cascadekv/cache.h"

namespace cascadekv {

/// Tokens from `begin` on that a step reserved, and then never stored in some layers.
struct Gap {
  int32_t begin;
  std::vector<bool> layers;
};

struct SequenceRecord {
  cache::Chain chain;
  std::vector<std::shared_ptr<const Gap>> gaps;
  int64_t step = 0;        ///< The number of the last step that it was in,
  int32_t step_begin = 0;  ///< and its length before that step.
};

using RecordId = std::list<SequenceRecord>::iterator;

/// A destructor may run on any thread at any time, even inside a call of the same cache. So a dropped handle
/// only moves its id to this list, which the cache's next call empties.
struct DroppedSequences {
  std::mutex mutex;
  std::list<RecordId> ids;
};

struct Sequence::Handle {
  std::weak_ptr<CacheState> cache;
  std::shared_ptr<DroppedSequences> dropped;
  std::list<RecordId> id;  ///< One entry, or none once freed. A list, so that moving it cannot fail.

  ~Handle();
};

struct Step::Body {
  std::vector<cache::Chain> chains;  ///< With the new tokens. That of a sequence with none is left empty.
  std::vector<int32_t> counts;
  int32_t rows = 0;
  int32_t stored_page_end = 0;   ///< The tokens of earlier steps are in pages below this.
  std::vector<bool> unstored;    ///< By layer: `attend` has not stored the new tokens yet.
  std::vector<bool> unreadable;  ///< By layer: one of the sequences has a gap.
  const char* ended_by = nullptr;

  // The first `attend` or `hand_over` fills these in.
  bool is_listed = false;
  std::vector<int32_t> lengths;
  std::vector<int64_t> slots;
  std::shared_ptr<void> device_slots;  ///< For Vulkan, whose kernels cannot take them from the host.
};

inline void check_latent_scales(const Call& call, bool is_latent, const CacheScales& scales) {
  if (is_latent && scales.v.index() != 0) {
    call.fail(
        "v_scale is given for a latent cache, whose values have the keys' scale; expected k_scale alone");
  }
}

class CacheState : public std::enable_shared_from_this<CacheState> {
 public:
  CacheState(const Call& call, const CacheOptions& options);

  /// Takes the cache for one call, and frees the sequences whose handles have been dropped.
  [[nodiscard]] std::unique_lock<std::mutex> enter();
  [[nodiscard]] Call call(std::string_view name) const { return {name, device_, "the cache"}; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const cache::BlockManager& blocks() const { return blocks_; }
  [[nodiscard]] const cache::Pool& pool() const { return pool_; }

  // Their namesakes in KVCache and Step explain these.
  Sequence create(std::span<const int32_t> tokens);
  std::vector<Sequence> fork(const Sequence& sequence, int64_t n);
  [[nodiscard]] int64_t length(const Sequence& sequence) const;
  void truncate(Sequence& sequence, int64_t length);
  void trim(int64_t window);
  void free(Sequence& sequence);
  Step extend(std::span<Sequence* const> sequences, std::span<const int32_t> counts);
  void reserve(int64_t pages);
  void remember(const Sequence& sequence, std::span<const int32_t> tokens);
  void forget();
  KernelChoice attend(Step::Body& step, int64_t layer_index, const Tensor& q, const Tensor& k,
                      const std::optional<Tensor>& v, const Output& output, std::optional<int64_t> window,
                      const RunOptions& options, Stream stream);
  StepTable hand_over(Step::Body& step);
  [[nodiscard]] LayerArrays arrays(int64_t layer_index) const;
  [[nodiscard]] bool is_fitting_scales() const;

 private:
  /// One plan serves all layers with the same query heads and window, step after step.
  struct StepPlan {
    LoadedPlan plan;
    int64_t step = 0;  ///< The one that it is loaded with.
  };

  [[nodiscard]] RecordId record_of(const Call& call, const Sequence& sequence, int64_t index = -1) const;
  Sequence add_sequence(const cache::Chain& chain, const std::vector<std::shared_ptr<const Gap>>& gaps);
  void erase(RecordId record) noexcept;
  void end_step(const char* cause);
  std::vector<cache::Chain*> all_chains();
  void end_step_of(const SequenceRecord& record, const char* cause);
  void make_room(const Call& call, int64_t pages);
  void shrink_if_sparse(int64_t pages_wanted = 0);

  void check_scales_are_fixed(const Call& call) const;
  void list_step(Step::Body& step);
  LoadedPlan& plan_for(const Call& call, Step::Body& step, const Heads& heads, std::optional<int64_t> window,
                       Stream stream);

  ForkSafeMutex mutex_;
  Device device_;
  Backend& backend_;
  int32_t layers_;
  DType dtype_;
  std::optional<int32_t> max_pages_;
  int32_t min_pages_;
  cache::Pool pool_;
  cache::BlockManager blocks_;
  std::optional<Float8Scales> k_scales_;
  std::optional<Float8Scales> v_scales_;  // A latent cache has none.
  int32_t peak_pages_ = 0;                // The most that were occupied since the pool last shrank.

  std::list<SequenceRecord> records_;
  std::shared_ptr<DroppedSequences> dropped_ = std::make_shared<DroppedSequences>();

  int64_t step_number_ = 0;
  int64_t planned_step_ = 0;          // The last step that attended.
  std::shared_ptr<Step::Body> step_;  // Null unless a step is live.
  cache::PageLists page_lists_;       // Of the live step. Kept for its memory.
  std::map<std::pair<int32_t, std::optional<int64_t>>, StepPlan> plans_;
};

}  // namespace cascadekv
