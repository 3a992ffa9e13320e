#include "api/cache_state.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "api/attend_arguments.h"

namespace cascadekv {
namespace {

constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxLayers = 1 << 16;
/// The pool shrinks once its occupied pages have fallen to this fraction of their peak.
constexpr double kSparse = 0.25;

/// Half as much again keeps the total cost of moving the pool linear.
int64_t with_spare(int64_t pages) { return pages + pages / 2; }

CacheView checked_format(const Call& call, const CacheOptions& options) {
  const DType stored = options.kv_dtype.value_or(options.dtype);
  if (!is_floating(options.dtype)) {
    call.fail<TypeError>("dtype is ", name_of(options.dtype), ", expected float16, bfloat16 or float32",
                         options.dtype == DType::float8_e4m3fn ? "; give it as kv_dtype" : "");
  }
  if (stored != options.dtype && stored != DType::float8_e4m3fn) {
    call.fail<TypeError>("kv_dtype is ", name_of(stored), ", expected float8_e4m3fn or the dtype, ",
                         name_of(options.dtype));
  }
  if (stored != DType::float8_e4m3fn && (options.scales.k.index() != 0 || options.scales.v.index() != 0)) {
    call.fail("a scale is given for pages of ", name_of(stored), ", expected kv_dtype='float8_e4m3fn'");
  }
  const auto [qk_dim, v_dim] = checked_dims(call, options.head_dim, options.v_head_dim);
  if (options.latent && v_dim > qk_dim) {
    call.fail("v_head_dim is ", v_dim, ", expected at most head_dim, ", qk_dim, ", in a latent cache");
  }
  check_latent_scales(call, options.latent, options.scales);
  return {.k = {},
          .v = {},
          .page_size = call.within("page_size", options.page_size, 1, kMaxCount),
          .kv_heads = call.within("kv_heads", options.kv_heads, 1, kMaxHeads),
          .qk_dim = qk_dim,
          .v_dim = v_dim,
          .dtype = stored};
}

std::optional<int32_t> checked_max_pages(const Call& call, const CacheOptions& options) {
  if (!options.max_pages) return std::nullopt;
  return call.within("max_pages", *options.max_pages, 1, kMaxPages);
}

void check_distinct(const Call& call, const std::vector<SequenceRecord*>& members) {
  std::vector<SequenceRecord*> sorted = members;
  std::ranges::sort(sorted);
  const auto repeated = std::ranges::adjacent_find(sorted);
  if (repeated == sorted.end()) return;
  const auto first = std::ranges::find(members, *repeated);
  const auto second = std::find(first + 1, members.end(), *repeated);
  call.fail("sequences[", second - members.begin(), "] repeats sequences[", first - members.begin(), "]");
}

}  // namespace

Sequence::Handle::~Handle() {
  if (id.empty()) return;
  const std::scoped_lock lock(dropped->mutex);
  dropped->ids.splice(dropped->ids.end(), id);
}

CacheState::CacheState(const Call& call, const CacheOptions& options)
    : device_(call.device()),
      backend_(call.backend()),
      layers_(call.within("layers", options.layers, 1, kMaxLayers)),
      dtype_(options.dtype),
      max_pages_(checked_max_pages(call, options)),
      min_pages_(call.within("min_pages", options.min_pages, 0, max_pages_.value_or(kMaxPages))),
      pool_(backend_, device_, device_.kind == DeviceKind::cuda ? options.allocator : nullptr, layers_,
            checked_format(call, options), options.latent),
      blocks_(static_cast<int32_t>(options.page_size)) {
  if (pool_.format().dtype == DType::float8_e4m3fn) {
    k_scales_.emplace(call, "k_scale", options.scales.k, layers_, pool_.format().kv_heads);
    if (!options.latent)
      v_scales_.emplace(call, "v_scale", options.scales.v, layers_, pool_.format().kv_heads);
  }
  pool_.resize(min_pages_, 0);
}

std::unique_lock<std::mutex> CacheState::enter() {
  std::unique_lock<std::mutex> turn(mutex_);
  std::list<RecordId> dropped;
  {
    const std::scoped_lock lock(dropped_->mutex);
    dropped.swap(dropped_->ids);
  }
  // The live step goes on, since nothing reuses a freed page before it ends.
  for (const RecordId record : dropped) erase(record);
  return turn;
}

RecordId CacheState::record_of(const Call& call, const Sequence& sequence, int64_t index) const {
  const auto name = [&] { return index < 0 ? "sequence" : text("sequences[", index, "]"); };
  const Sequence::Handle* handle = sequence.handle_.get();
  if (handle != nullptr && handle->dropped != dropped_) call.fail(name(), " belongs to another cache");
  if (handle == nullptr || handle->id.empty()) call.fail(name(), " has been freed");
  return handle->id.front();
}

Sequence CacheState::add_sequence(const cache::Chain& chain,
                                  const std::vector<std::shared_ptr<const Gap>>& gaps) {
  std::list<SequenceRecord> added{{.chain = {}, .gaps = gaps}};
  auto handle = std::make_unique<Sequence::Handle>();
  handle->cache = weak_from_this();
  handle->dropped = dropped_;
  handle->id.push_back(added.begin());
  added.front().chain = blocks_.fork(chain);
  records_.splice(records_.end(), added);
  return Sequence(std::move(handle));
}

void CacheState::erase(RecordId record) noexcept {
  blocks_.truncate(record->chain, 0);
  records_.erase(record);
}

Sequence CacheState::create(std::span<const int32_t> tokens) {
  Sequence sequence = add_sequence({}, {});
  sequence.handle_->id.front()->chain =
      blocks_.match(tokens.first(std::min<size_t>(tokens.size(), kMaxCount)));
  return sequence;
}

std::vector<Sequence> CacheState::fork(const Sequence& sequence, int64_t n) {
  const Call call = this->call("KVCache.fork");
  const SequenceRecord& parent = *record_of(call, sequence);
  std::vector<Sequence> children;
  children.reserve(call.within("n", n, 0, kMaxCount));
  end_step_of(parent, "a fork of one of its sequences");
  while (std::ssize(children) < n) children.push_back(add_sequence(parent.chain, parent.gaps));
  return children;
}

int64_t CacheState::length(const Sequence& sequence) const {
  return record_of(call("KVCache.length"), sequence)->chain.length;
}

void CacheState::truncate(Sequence& sequence, int64_t length) {
  const Call call = this->call("KVCache.truncate");
  SequenceRecord& record = *record_of(call, sequence);
  const int32_t kept = call.within("length", length, 0, record.chain.length);
  if (kept > 0 && !blocks_.holds(record.chain, kept - 1))
    call.fail("length is ", kept, ", but trim has given back the page at which the sequence would end");
  end_step_of(record, "one of its sequences was truncated");
  blocks_.truncate(record.chain, kept);
  std::erase_if(record.gaps, [&](const auto& gap) { return gap->begin >= kept; });
  shrink_if_sparse();
}

void CacheState::trim(int64_t window) {
  const int32_t reach = call("KVCache.trim").within("window", window, 1, kMaxCount);
  end_step("a trim");
  blocks_.trim(all_chains(), reach);
  shrink_if_sparse();
}

std::vector<cache::Chain*> CacheState::all_chains() {
  std::vector<cache::Chain*> chains;
  for (SequenceRecord& record : records_) chains.push_back(&record.chain);
  return chains;
}

void CacheState::free(Sequence& sequence) {
  const auto record = record_of(call("KVCache.free"), sequence);
  end_step_of(*record, "one of its sequences was freed");
  erase(record);
  sequence.handle_->id.clear();
  shrink_if_sparse();
}

void CacheState::remember(const Sequence& sequence, std::span<const int32_t> tokens) {
  const Call call = this->call("KVCache.remember");
  SequenceRecord& record = *record_of(call, sequence);
  if (std::ssize(tokens) > record.chain.length) {
    call.fail("tokens has ", tokens.size(), " entries, but the sequence has only ", record.chain.length);
  }
  const bool is_unfinished = step_ && record.step == step_number_ && record.step_begin < std::ssize(tokens) &&
                             std::ranges::count(step_->unstored, true) > 0;
  if (is_unfinished ||
      std::ranges::any_of(record.gaps, [&](auto& gap) { return gap->begin < std::ssize(tokens); })) {
    call.fail("some of the tokens have not been stored in every layer");
  }
  end_step_of(record, "one of its sequences was remembered");
  try {
    blocks_.remember(record.chain, tokens);
  } catch (const ValueError& error) {
    call.fail(error.what());
  }
}

void CacheState::forget() {
  blocks_.forget();
  shrink_if_sparse();
}

void CacheState::end_step_of(const SequenceRecord& record, const char* cause) {
  if (record.step == step_number_) end_step(cause);
}

/// Makes the live step stale, and notes the tokens that it leaves unstored. It may be repeated if it throws.
void CacheState::end_step(const char* cause) {
  if (!step_) return;
  const std::vector<bool>& unstored = step_->unstored;
  const auto covers_unstored = [&](const std::shared_ptr<const Gap>& gap) {
    return std::ranges::equal(gap->layers, unstored, std::greater_equal{});
  };
  if (std::ranges::count(unstored, true) > 0) {
    for (SequenceRecord& record : records_) {
      if (record.step != step_number_ || record.step_begin == record.chain.length) continue;
      if (std::ranges::any_of(record.gaps, covers_unstored)) continue;
      record.gaps.push_back(std::make_shared<Gap>(Gap{record.step_begin, unstored}));
    }
  }
  step_->ended_by = cause;
  step_ = nullptr;
}

/// Makes sure that `pages` more pages can be taken. Under a limit the pool grows before it evicts a cached
/// page. With no limit it evicts first, or remembered pages would fill the device.
void CacheState::make_room(const Call& call, int64_t pages) {
  const int64_t limit = max_pages_.value_or(kMaxPages);
  const int64_t needed = blocks_.pages_used() + pages;
  if (needed > limit) {
    call.fail<MemoryError>("the new tokens need ", pages, " more pages beside the ", blocks_.pages_used(),
                           " in use, but max_pages is ", limit);
  }
  const int64_t wanted = std::min(limit, needed + (max_pages_ ? blocks_.pages_cached() : 0));
  if (wanted <= pool_.pages()) return;
  const auto has_grown_to = [&](int64_t size) {
    try {
      if (size > pool_.pages()) pool_.resize(static_cast<int32_t>(size), blocks_.page_end());
      return true;
    } catch (const MemoryError&) {
      return false;
    } catch (const std::bad_alloc&) {
      return false;
    }
  };
  if (has_grown_to(std::min(limit, with_spare(wanted))) || has_grown_to(needed)) return;
  const std::string message = text(device_.name(), " has too little memory for ", needed, " pages");
  device_.kind == DeviceKind::cuda ? call.fail<DeviceMemoryError>(message) : call.fail<MemoryError>(message);
}

/// Moves pages, so it waits until nobody can use the live step. If it fails, the pool merely stays larger.
void CacheState::shrink_if_sparse(int64_t pages_wanted) {
  const int64_t occupied = blocks_.pages_used() + blocks_.pages_cached() + pages_wanted;
  const int64_t size = std::max<int64_t>(min_pages_, with_spare(occupied));
  if (static_cast<double>(occupied) >= kSparse * peak_pages_ || size >= pool_.pages()) return;
  if (step_.use_count() > 1) return;
  try {
    blocks_.compact(all_chains(), [&](std::span<const PageCopy> moves) { pool_.copy(moves); });
    peak_pages_ = static_cast<int32_t>(occupied);
    pool_.resize(static_cast<int32_t>(size), blocks_.page_end());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller's own work has succeeded.
  }
}

void CacheState::reserve(int64_t pages) {
  const Call call = this->call("KVCache.reserve");
  make_room(call, call.within("pages", pages, 0, kMaxPages));
  peak_pages_ =
      blocks_.pages_used() + blocks_.pages_cached();  // The room is not given back before it is used.
}

Step CacheState::extend(std::span<Sequence* const> sequences, std::span<const int32_t> counts) {
  const Call call = this->call("KVCache.extend");
  if (counts.size() != sequences.size()) {
    call.fail("counts has ", counts.size(), " entries, expected ", sequences.size(), " like sequences");
  }
  std::vector<SequenceRecord*> members;
  std::vector<cache::Chain*> chains;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    members.push_back(&*record_of(call, *sequences[index], index));
    chains.push_back(&members.back()->chain);
    if (const int32_t most = kMaxCount - chains.back()->length; counts[index] < 0 || counts[index] > most) {
      call.fail("counts[", index, "] is ", counts[index], ", expected 0 to ", most);
    }
  }
  check_distinct(call, members);
  const int64_t rows = std::reduce(counts.begin(), counts.end(), int64_t{0});
  if (rows > kMaxCount) call.fail("counts add up to more than the limit of ", kMaxCount, " rows");

  const int64_t demand = blocks_.demand(chains, counts);
  make_room(call, demand);
  end_step("a later extend");
  shrink_if_sparse(demand);

  auto body = std::make_shared<Step::Body>();
  body->chains.resize(members.size());
  body->counts.assign(counts.begin(), counts.end());
  body->rows = static_cast<int32_t>(rows);
  body->stored_page_end = blocks_.page_end();
  body->unstored.assign(layers_, true);
  body->unreadable.assign(layers_, false);
  blocks_.extend(chains, counts, pool_.pages(), [&](std::span<const PageCopy> copies) {
    pool_.copy(copies);
    for (const PageCopy& copy : copies)
      body->stored_page_end = std::max(body->stored_page_end, copy.target + 1);
  });

  ++step_number_;
  for (size_t index = 0; index < members.size(); ++index) {
    SequenceRecord& member = *members[index];
    member.step = step_number_;
    member.step_begin = member.chain.length - counts[index];
    if (counts[index] == 0) continue;
    body->chains[index] = member.chain;
    for (const auto& gap : member.gaps) {
      for (int32_t layer = 0; layer < layers_; ++layer) {
        if (gap->layers[layer]) body->unreadable[layer] = true;
      }
    }
  }
  peak_pages_ = std::max(peak_pages_, blocks_.pages_used() + blocks_.pages_cached());
  step_ = body;
  Step step;
  step.cache_ = shared_from_this();
  step.body_ = std::move(body);
  return step;
}

}  // namespace cascadekv
