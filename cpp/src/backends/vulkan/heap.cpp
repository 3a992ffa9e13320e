#include "backends/vulkan/heap.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cascadekv/errors.h"
#include "contract/common.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

constexpr size_t kAlignment = 256;
/// A request for more than half of this gets a block of its own.
constexpr size_t kSlabBytes = size_t{32} << 20U;
/// With more than this in retired blocks, the heap waits for them to be freed before it asks for a new one.
constexpr size_t kMaxRetiredBytes = size_t{64} << 20U;

/// Adds a range to a map of sizes by address, and joins it with its neighbours.
void add_free_range(std::map<uint64_t, size_t>& ranges, uint64_t address, size_t bytes) {
  auto range = ranges.emplace(address, bytes).first;
  if (range != ranges.begin() && std::prev(range)->first + std::prev(range)->second == address) --range;
  for (auto next = std::next(range); next != ranges.end() && range->first + range->second == next->first;) {
    range->second += next->second;
    next = ranges.erase(next);
  }
}

}  // namespace

std::shared_ptr<void> Heap::allocate(size_t bytes) {
  if (bytes > physical_.largest_allocation) {
    throw MemoryError(text("Vulkan could not allocate ", bytes, " bytes: the maxMemoryAllocationSize of the ",
                           physical_.name, " is ", physical_.largest_allocation));
  }
  const bool shares_slab = bytes <= kSlabBytes / 2;
  if (shares_slab) bytes = round_up(std::max<size_t>(bytes, 1), kAlignment);
  std::unique_lock lock(mutex_);
  std::optional<uint64_t> address = shares_slab ? take_free_range(bytes) : std::nullopt;
  if (!address) {
    lock.unlock();
    Slab slab{get_block(shares_slab ? kSlabBytes : bytes), {}};
    address = slab.block->address();
    if (shares_slab) {
      slab.free_ranges.emplace(*address + bytes, slab.block->bytes() - bytes);
    } else {
      bytes = slab.block->bytes();
    }
    lock.lock();
    slabs_.emplace(*address, std::move(slab));
  }
  allocations_.emplace(*address, Allocation{bytes});
  lock.unlock();
  return {std::bit_cast<void*>(*address), [this](void* freed) { release(std::bit_cast<uint64_t>(freed)); }};
}

BufferOffset Heap::find(const void* address, size_t bytes) {
  const auto wanted = std::bit_cast<uint64_t>(address);
  const std::scoped_lock lock(mutex_);
  const auto slab = slabs_.lower_bound(wanted);
  if (slab == slabs_.end() || wanted - slab->first + bytes > slab->second.block->bytes()) {
    throw ValueError(
        text("the ", bytes, " bytes at ", address, " are not part of an Array on the ", physical_.name));
  }
  return {slab->second.block.get(), wanted - slab->first};
}

size_t Heap::reserved_bytes() {
  const std::scoped_lock lock(mutex_);
  size_t bytes = 0;
  for (const auto& [address, slab] : slabs_) bytes += slab.block->bytes();
  return bytes;
}

std::byte* Heap::expose_to_host(const void* address) {
  std::byte* mapped = find(address, 0).mapped();
  const std::scoped_lock lock(mutex_);
  Allocation* allocation = mapped == nullptr ? nullptr : allocation_at(address);
  if (allocation != nullptr && !std::exchange(allocation->is_exposed, true)) ++exposed_count_;
  return mapped;
}

bool Heap::is_exposed(const void* address) {
  if (exposed_count_ == 0) return false;
  const std::scoped_lock lock(mutex_);
  const Allocation* allocation = allocation_at(address);
  return allocation != nullptr && allocation->is_exposed;
}

std::optional<uint64_t> Heap::take_free_range(size_t bytes) {
  for (auto& [start, slab] : slabs_) {
    const auto range =
        std::ranges::find_if(slab.free_ranges, [&](const auto& entry) { return entry.second >= bytes; });
    if (range == slab.free_ranges.end()) continue;
    const auto [address, size] = *range;
    if (size > bytes) slab.free_ranges.emplace(address + bytes, size - bytes);
    slab.free_ranges.erase(range);
    return address;
  }
  return std::nullopt;
}

Heap::Allocation* Heap::allocation_at(const void* address) {
  const auto wanted = std::bit_cast<uint64_t>(address);
  const auto entry = allocations_.lower_bound(wanted);
  return entry != allocations_.end() && wanted - entry->first < entry->second.bytes ? &entry->second
                                                                                    : nullptr;
}

// Calls that are queued one after another each release memory that the device has yet to use. Taking such a
// block again, or else waiting for it, keeps the total near what one call needs.
std::shared_ptr<Block> Heap::get_block(size_t bytes) {
  size_t retired_bytes = 0;
  {
    const std::scoped_lock lock(mutex_);
    for (std::weak_ptr<Block>& retired : retired_) {
      const std::shared_ptr<Block> block = retired.lock();
      if (!block) continue;
      if (block->bytes() >= bytes && block->bytes() - bytes <= bytes / 8)
        return std::exchange(retired, {}).lock();
      retired_bytes += block->bytes();
    }
  }
  if (retired_bytes > kMaxRetiredBytes) queue_.finish();
  try {
    return std::make_shared<Block>(physical_, driver_, use_, bytes);
  } catch (const MemoryError&) {
    queue_.finish();  // Frees the retired blocks of every heap.
    return std::make_shared<Block>(physical_, driver_, use_, bytes);
  }
}

void Heap::release(uint64_t address) {
  if (is_forked()) return;
  std::unique_lock lock(mutex_);
  const Allocation allocation = allocations_.extract(address).mapped();
  if (allocation.is_exposed) --exposed_count_;
  const auto slab = slabs_.lower_bound(address);
  add_free_range(slab->second.free_ranges, address, allocation.bytes);
  if (!slab->second.is_unused()) return;

  // One unused slab stays, or a loop of one-shot calls would allocate from the driver each time.
  const auto unused =
      std::ranges::count_if(slabs_, [](const auto& entry) { return entry.second.is_unused(); });
  if (unused == 1 && slab->second.block->bytes() == kSlabBytes) return;
  std::shared_ptr<Block> block = std::move(slab->second.block);
  slabs_.erase(slab);
  std::erase_if(retired_, [](const std::weak_ptr<Block>& retired) { return retired.expired(); });
  retired_.emplace_back(block);
  lock.unlock();
  queue_.keep_until_done(std::move(block));
  queue_.drop_finished_resources();
}

}  // namespace cascadekv::vulkan
