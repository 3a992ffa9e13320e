#include "backends/vulkan/gpu.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cascadekv/errors.h"
#include "platform/operating_system.h"

namespace cascadekv::vulkan {
namespace {

/// Large copies go through this much staging memory at a time.
constexpr size_t kChunkBytes = size_t{8} << 20U;
/// Queued uploads hold their staging memory. Once it has grown past this, an upload first waits for them.
constexpr size_t kMaxStagingBytes = size_t{64} << 20U;
/// Less than this is quicker to copy than to import.
constexpr size_t kMinImportBytes = size_t{64} << 10U;
/// Slot -1 means "skip this token", so it is never reported.
constexpr int64_t kNoBadSlot = -1;

}  // namespace

Gpu::Gpu(const PhysicalDevice& opened)
    : physical(opened),
      driver(physical.open()),
      pipelines(physical, driver),
      queue(physical, driver, pipelines),
      memory(physical, driver, queue, MemoryUse::arrays),
      staging_(physical, driver, queue, MemoryUse::staging),
      bad_slot_(physical, driver, MemoryUse::staging, sizeof(int64_t)) {
  bad_slot() = kNoBadSlot;
}

void Gpu::upload(void* destination, const void* source, size_t bytes) {
  if (bytes == 0) return;
  const BufferOffset target = memory.find(destination, bytes);
  if (target.mapped() != nullptr && bytes > kChunkBytes) {
    queue.finish();
    std::memcpy(target.mapped(), source, bytes);
    return;
  }
  if (staging_.reserved_bytes() > kMaxStagingBytes) queue.finish();
  // The host fills one chunk while the device copies the other. Both are allocated first, so a lack of memory
  // leaves the destination as it was.
  std::shared_ptr<void> chunks = staging_.allocate(std::min(2 * kChunkBytes, bytes));
  const BufferOffset first = staging_.find(chunks.get(), 0);
  for (size_t done = 0; done < bytes; done += kChunkBytes) {
    const size_t size = std::min(kChunkBytes, bytes - done);
    const BufferOffset staged{first.block, first.offset + done % (2 * kChunkBytes)};
    const uint64_t previous = done == 0 ? 0 : queue.flush();
    std::memcpy(staged.mapped(), static_cast<const std::byte*>(source) + done, size);
    queue.copy({target.block, target.offset + done}, staged, size);
    if (done > 0) queue.wait(previous);
  }
  queue.keep_until_done(std::move(chunks));
  wait_if_exposed({destination});
}

void Gpu::download(void* destination, const void* source, size_t bytes) {
  const BufferOffset origin = memory.find(source, bytes);
  if (origin.mapped() != nullptr) {
    queue.finish();
    std::memcpy(destination, origin.mapped(), bytes);
    return;
  }
  const std::shared_ptr<void> chunk = staging_.allocate(std::min(kChunkBytes, bytes));
  for (size_t done = 0; done < bytes; done += kChunkBytes) {
    const size_t size = std::min(kChunkBytes, bytes - done);
    const BufferOffset staged = staging_.find(chunk.get(), size);
    queue.copy(staged, {origin.block, origin.offset + done}, size);
    queue.finish();
    std::memcpy(static_cast<std::byte*>(destination) + done, staged.mapped(), size);
  }
}

std::shared_ptr<void> Gpu::import_host(void* host, size_t bytes) {
  if (physical.import_alignment == 0 || bytes < kMinImportBytes) return nullptr;
  const uint64_t skipped = std::bit_cast<uint64_t>(host) % physical.import_alignment;
  const auto covered = round_up<uint64_t>(skipped + bytes, physical.import_alignment);
  const uint64_t begin = std::bit_cast<uint64_t>(host) - skipped;
  if (covered > physical.largest_allocation) return nullptr;
  // NVIDIA's driver refuses to import other memory, such as a shared file's, and after one refusal it fails
  // every allocation. So it must not be asked.
  if (!platform::is_private_and_writable(begin, begin + covered)) return nullptr;
  const std::shared_ptr<Block> block =
      Block::import_host(physical, driver, static_cast<std::byte*>(host) - skipped, covered);
  if (!block) return nullptr;
  return {std::bit_cast<void*>(block->address() + skipped), [this, block](void*) { queue.try_to_finish(); }};
}

void Gpu::wait_if_exposed(std::initializer_list<const void*> arrays) {
  if (std::ranges::any_of(arrays, [&](const void* array) { return memory.is_exposed(array); }))
    queue.finish();
}

SharedWorkspace::Lease Gpu::lease_workspace(size_t bytes) {
  const std::scoped_lock lock(workspace_mutex_);
  return workspace_.lease(bytes, [&](size_t size) { return memory.allocate(size); });
}

int64_t* Gpu::bad_slot_address() const { return std::bit_cast<int64_t*>(bad_slot_.address()); }

std::optional<int64_t> Gpu::take_bad_slot() {
  if (bad_slot().load(std::memory_order_relaxed) == kNoBadSlot) return std::nullopt;
  const int64_t slot = bad_slot().exchange(kNoBadSlot);
  return slot == kNoBadSlot ? std::nullopt : std::optional(slot);
}

std::atomic_ref<int64_t> Gpu::bad_slot() const {
  return std::atomic_ref(*reinterpret_cast<int64_t*>(bad_slot_.mapped()));
}

}  // namespace cascadekv::vulkan
