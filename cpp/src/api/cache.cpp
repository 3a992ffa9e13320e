#include "cascadekv/cache.h"

#include "api/cache_state.h"

namespace cascadekv {

Sequence::Sequence(std::unique_ptr<Handle> handle) : handle_(std::move(handle)) {}
Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

std::optional<std::int64_t> Sequence::length() const {
  const std::shared_ptr<CacheState> cache = handle_ ? handle_->cache.lock() : nullptr;
  if (!cache) return std::nullopt;
  const auto turn = cache->enter();
  return handle_->id.empty() ? std::nullopt : std::optional(cache->length(*this));
}

Sequence Sequence::fork() const {
  const std::shared_ptr<CacheState> cache = handle_ ? handle_->cache.lock() : nullptr;
  if (!cache) throw ValueError("Sequence::fork: the sequence has no cache any more");
  const auto turn = cache->enter();
  return std::move(cache->fork(*this, 1).front());
}

KernelChoice Step::attend(std::int64_t layer, const Tensor& q, const Tensor& k,
                          const std::optional<Tensor>& v, const Output& output,
                          std::optional<std::int64_t> window, const RunOptions& options, Stream stream) {
  const auto turn = cache_->enter();
  return cache_->attend(*body_, layer, q, k, v, output, window, options, stream);
}

StepTable Step::hand_over() {
  const auto turn = cache_->enter();
  return cache_->hand_over(*body_);
}

std::int64_t Step::v_head_dim() const { return cache_->pool().format().v_dim; }

KVCache::KVCache(const CacheOptions& options, Device device)
    : state_(std::make_shared<CacheState>(Call("KVCache", resolve_for("KVCache", device), "the cache"),
                                          options)) {}

Sequence KVCache::create(std::span<const std::int32_t> tokens) {
  const auto turn = state_->enter();
  return state_->create(tokens);
}

std::vector<Sequence> KVCache::fork(const Sequence& sequence, std::int64_t n) {
  const auto turn = state_->enter();
  return state_->fork(sequence, n);
}

std::int64_t KVCache::length(const Sequence& sequence) const {
  const auto turn = state_->enter();
  return state_->length(sequence);
}

void KVCache::truncate(Sequence& sequence, std::int64_t length) {
  const auto turn = state_->enter();
  state_->truncate(sequence, length);
}

void KVCache::trim(std::int64_t window) {
  const auto turn = state_->enter();
  state_->trim(window);
}

void KVCache::free(Sequence& sequence) {
  const auto turn = state_->enter();
  state_->free(sequence);
}

Step KVCache::extend(std::span<Sequence* const> sequences, std::span<const std::int32_t> counts) {
  const auto turn = state_->enter();
  return state_->extend(sequences, counts);
}

void KVCache::reserve(std::int64_t pages) {
  const auto turn = state_->enter();
  state_->reserve(pages);
}

void KVCache::remember(const Sequence& sequence, std::span<const std::int32_t> tokens) {
  const auto turn = state_->enter();
  state_->remember(sequence, tokens);
}

void KVCache::forget() {
  const auto turn = state_->enter();
  state_->forget();
}

LayerArrays KVCache::arrays(std::int64_t layer) const {
  const auto turn = state_->enter();
  return state_->arrays(layer);
}

std::int64_t KVCache::pool_moves() const {
  const auto turn = state_->enter();
  return state_->pool().moves();
}

bool KVCache::is_fitting_scales() const {
  const auto turn = state_->enter();
  return state_->is_fitting_scales();
}

PageCounts KVCache::pages() const {
  const auto turn = state_->enter();
  const cache::BlockManager& blocks = state_->blocks();
  return {blocks.pages_used(), blocks.pages_saved(), blocks.pages_cached(), state_->pool().pages()};
}

Device KVCache::device() const { return state_->device(); }

}  // namespace cascadekv
