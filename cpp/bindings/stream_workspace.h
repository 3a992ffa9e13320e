// The workspace that plans keep ready in a framework's allocator, since allocating for each run would take
// the host a quarter as long again as the run itself.
//
// Only planning allocates it. Memory that a run kept could land in the pool of a compiled graph, which allows
// none that it does not know of.
#pragma once

#include <atomic>
#include <memory>

#include "frameworks.h"

namespace cascadekv::python {

/// Memory that one run at a time may use, in the order of its stream.
struct WorkspaceBlock {
  WorkspaceBlock(Stream stream, std::size_t bytes, std::shared_ptr<void> memory)
      : stream(stream), bytes(bytes), memory(std::move(memory)) {}

  Stream stream;
  std::size_t bytes;
  std::shared_ptr<void> memory;
  std::atomic<bool> is_lent = false;
};

/// One plan's claim on the workspace of a stream, which is sized for the largest claim and freed with the
/// last. The GIL guards it.
class WorkspaceClaim {
 public:
  WorkspaceClaim() = default;
  WorkspaceClaim(WorkspaceClaim&&) = default;
  ~WorkspaceClaim() { withdraw(); }

  /// Replaces the claim by one on the current stream of the framework behind `exchange`, or by none if that
  /// is null.
  void renew(const DLPackExchangeAPI* exchange, Device device, std::size_t bytes);
  /// Null if nothing is claimed, or the memory could not be had.
  [[nodiscard]] std::shared_ptr<WorkspaceBlock> block() const;

 private:
  struct Workspace;

  std::shared_ptr<Workspace> withdraw() noexcept;

  std::shared_ptr<Workspace> workspace_;
  std::size_t bytes_ = 0;
};

/// Lends a run the claimed block if it can, and otherwise allocates.
class WorkspaceLender final : public Allocator {
 public:
  WorkspaceLender(std::shared_ptr<WorkspaceBlock> block, Allocator* fallback)
      : block_(std::move(block)), fallback_(fallback) {}

  std::shared_ptr<void> allocate(std::size_t bytes, Device device, Stream stream) override;

 private:
  std::shared_ptr<WorkspaceBlock> block_;
  Allocator* fallback_;
};

}  // namespace cascadekv::python
