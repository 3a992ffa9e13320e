#include "backends/cuda/uploader.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace cascadekv::cuda {
namespace {

constexpr size_t kSmallestBuffer = size_t{16} << 10U;
/// Pinning is slow, so small buffers are made several at a time.
constexpr size_t kPinnedAtOnce = size_t{1} << 20U;
/// Buffers beyond this, which a burst of uploads on a busy stream leaves, are freed once they are idle.
constexpr size_t kRetainedBytes = size_t{64} << 20U;
/// Copying a shorter gap takes less time than another cudaMemcpyAsync.
constexpr size_t kLongestGapCopied = size_t{32} << 10U;

struct Copy {
  size_t from;  // In the buffer.
  size_t to;
  size_t bytes;
};

}  // namespace

/// Unpinning waits for the device, so it is put off until no upload is queued.
void Uploader::trim() {
  if (pinned_bytes_ <= std::max(kRetainedBytes, buffers_.empty() ? 0 : 4 * buffers_.back().bytes)) return;
  if (!std::ranges::all_of(buffers_, &Event::has_happened, &Buffer::copied)) return;
  buffers_.clear();
  pinned_bytes_ = 0;
}

Uploader::Buffer& Uploader::idle_buffer(size_t bytes) {
  const size_t size = std::bit_ceil(std::max(bytes, kSmallestBuffer));
  auto oldest = std::ranges::find(buffers_, size, &Buffer::bytes);
  if (oldest == buffers_.end() || !oldest->copied.has_happened()) {
    const ContextScope scope(device_, ContextScope::Kind::primary);
    const size_t total = std::max(size, kPinnedAtOnce);
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, total), "allocate pinned memory for a plan");
    const std::shared_ptr<std::byte> owner(static_cast<std::byte*>(pinned), cudaFreeHost);
    for (size_t offset = 0; offset < total; offset += size) {
      buffers_.emplace_front(std::shared_ptr<std::byte>(owner, owner.get() + offset), size, device_);
    }
    pinned_bytes_ += total;
    oldest = buffers_.begin();
  }
  buffers_.splice(buffers_.end(), buffers_, oldest);
  return *oldest;
}

void Uploader::upload(std::byte* target, std::span<const Section> sections, cudaStream_t stream) {
  std::vector<Copy> copies{{0, sections.front().offset, 0}};
  std::vector<size_t> places;  // Of each section in the buffer.
  for (const auto& [offset, bytes] : sections) {
    if (const Copy last = copies.back(); offset > last.to + last.bytes + kLongestGapCopied) {
      copies.push_back({last.from + last.bytes, offset, 0});
    }
    Copy& copy = copies.back();
    places.push_back(copy.from + offset - copy.to);
    copy.bytes = offset - copy.to + bytes.size();
  }

  lend(copies.back().from + copies.back().bytes, stream, [&](std::byte* pinned) {
    for (size_t index = 0; index < sections.size(); ++index) {
      std::ranges::copy(sections[index].bytes, pinned + places[index]);
    }
    for (const auto& [from, to, bytes] : copies) {
      if (bytes == 0) continue;
      check(cudaMemcpyAsync(target + to, pinned + from, bytes, cudaMemcpyHostToDevice, stream),
            "upload a plan");
    }
  });
}

void Uploader::lend(size_t bytes, cudaStream_t stream, const std::function<void(std::byte*)>& enqueue) {
  const std::scoped_lock lock(mutex_);
  trim();
  Buffer& buffer = idle_buffer(bytes);
  try {
    enqueue(buffer.data.get());
  } catch (...) {
    buffer.copied.record(stream);  // Some of the work may be queued.
    throw;
  }
  buffer.copied.record(stream);
}

}  // namespace cascadekv::cuda
