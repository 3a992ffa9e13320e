#include "stream_workspace.h"

#include <map>
#include <set>

#include "cascadekv/errors.h"

namespace cascadekv::python {
namespace {

/// A block is replaced by a smaller one once it is this many times the largest claim.
constexpr std::size_t kMostOversize = 4;

}  // namespace

struct WorkspaceClaim::Workspace {
  std::multiset<std::size_t> claims;
  std::shared_ptr<WorkspaceBlock> block;
};

std::shared_ptr<WorkspaceClaim::Workspace> WorkspaceClaim::withdraw() noexcept {
  if (workspace_) workspace_->claims.erase(workspace_->claims.find(bytes_));
  return std::move(workspace_);
}

void WorkspaceClaim::renew(const DLPackExchangeAPI* exchange, Device device, std::size_t bytes) {
  const std::shared_ptr<Workspace> kept_meanwhile = withdraw();
  if (exchange == nullptr || device.kind != DeviceKind::cuda || bytes == 0) return;
  const Stream stream = current_stream(*exchange, device);
  if (is_capturing(device, stream)) return;
  static auto& by_stream = *new std::map<std::pair<int, void*>, std::weak_ptr<Workspace>>;
  std::erase_if(by_stream, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Workspace>& known = by_stream[{device.index, stream.handle}];
  const std::shared_ptr<Workspace> shared = known.expired() ? std::make_shared<Workspace>() : known.lock();
  known = shared;
  shared->claims.insert(bytes);
  workspace_ = shared;
  bytes_ = bytes;

  const std::size_t needed = *shared->claims.rbegin();
  if (shared->block && shared->block->bytes >= needed && shared->block->bytes <= kMostOversize * needed)
    return;
  // Claims grow step by step, so a block that is outgrown is replaced with room to spare.
  const std::size_t size = shared->block && shared->block->bytes < needed ? needed + needed / 4 : needed;
  shared->block = nullptr;
  try {
    shared->block = std::make_shared<WorkspaceBlock>(
        stream, size, ExchangeAllocator(exchange).allocate(size, device, stream));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the run tries again, and reports a failure.
  }
}

std::shared_ptr<WorkspaceBlock> WorkspaceClaim::block() const {
  return workspace_ ? workspace_->block : nullptr;
}

std::shared_ptr<void> WorkspaceLender::allocate(std::size_t bytes, Device device, Stream stream) {
  // A graph may replay on any stream, so it needs memory of its own.
  const bool suits =
      block_ && block_->stream == stream && block_->bytes >= bytes && !is_capturing(device, stream);
  if (!suits || block_->is_lent.exchange(true)) return fallback_->allocate(bytes, device, stream);
  return {block_->memory.get(), [block = block_.get()](void* /*memory*/) { block->is_lent = false; }};
}

}  // namespace cascadekv::python
