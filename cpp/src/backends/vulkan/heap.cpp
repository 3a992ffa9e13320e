#include "backends/vulkan/heap.h"

#include <algorithm>
#include <bit>

#include "cascadekv/errors.h"
#include "contract/common.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

constexpr size_t kAlignment = 256;
/// A request for more than half of this gets a block of its own.
constexpr size_t kSlabBytes = size_t{32} << 20U;

}  // namespace

std::shared_ptr<void> Heap::allocate(size_t bytes) {
  if (bytes > card_.largest_allocation) {
    throw MemoryError(text("Vulkan could not allocate ", bytes, " bytes: the maxMemoryAllocationSize of the ",
                           card_.name, " is ", card_.largest_allocation));
  }
  const bool shares = bytes <= kSlabBytes / 2;
  if (shares) bytes = round_up(bytes, kAlignment);
  std::optional<uint64_t> address = shares ? fill_hole(bytes) : std::nullopt;
  if (!address) {
    Slab slab{new_block(shares ? kSlabBytes : bytes), {}};
    address = slab.block->address();
    if (shares) slab.holes.emplace(*address + bytes, kSlabBytes - bytes);
    const std::scoped_lock lock(mutex_);
    slabs_.emplace(*address, std::move(slab));
  }
  return {std::bit_cast<void*>(*address),
          [this, bytes](void* freed) { release(std::bit_cast<uint64_t>(freed), bytes); }};
}

Spot Heap::find(const void* address, size_t bytes) {
  const auto wanted = std::bit_cast<uint64_t>(address);
  const std::scoped_lock lock(mutex_);
  const auto slab = slabs_.lower_bound(wanted);
  if (slab == slabs_.end() || wanted - slab->first + bytes > slab->second.block->bytes()) {
    throw ValueError(
        text("the ", bytes, " bytes at ", address, " are not part of an Array on the ", card_.name));
  }
  return {slab->second.block.get(), wanted - slab->first};
}

std::optional<uint64_t> Heap::fill_hole(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (auto& [start, slab] : slabs_) {
    const auto hole =
        std::ranges::find_if(slab.holes, [&](const auto& entry) { return entry.second >= bytes; });
    if (hole == slab.holes.end()) continue;
    const auto [address, size] = *hole;
    if (size > bytes) slab.holes.emplace(address + bytes, size - bytes);
    slab.holes.erase(hole);
    return address;
  }
  return std::nullopt;
}

std::shared_ptr<Block> Heap::new_block(size_t bytes) {
  try {
    return std::make_shared<Block>(card_, driver_, use_, bytes);
  } catch (const MemoryError&) {
    queue_.finish();  // Frees the blocks that were waiting for queued work.
    return std::make_shared<Block>(card_, driver_, use_, bytes);
  }
}

void Heap::release(uint64_t address, size_t bytes) {
  if (is_forked()) return;
  std::unique_lock lock(mutex_);
  const auto slab = slabs_.lower_bound(address);
  auto& holes = slab->second.holes;
  auto hole = holes.emplace(address, bytes).first;
  if (hole != holes.begin() && std::prev(hole)->first + std::prev(hole)->second == address) --hole;
  for (auto next = std::next(hole); next != holes.end() && hole->first + hole->second == next->first;) {
    hole->second += next->second;
    next = holes.erase(next);
  }
  if (!slab->second.is_unused()) return;

  // One unused slab stays, or a loop of one-shot calls would go to the driver for each.
  const auto unused =
      std::ranges::count_if(slabs_, [](const auto& entry) { return entry.second.is_unused(); });
  if (unused == 1 && slab->second.block->bytes() == kSlabBytes) return;
  std::shared_ptr<Block> block = std::move(slab->second.block);
  slabs_.erase(slab);
  lock.unlock();
  queue_.keep_until_done(std::move(block));
}

}  // namespace cascadekv::vulkan
