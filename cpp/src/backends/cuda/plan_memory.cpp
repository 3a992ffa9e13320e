#include "backends/cuda/plan_memory.h"

#include <chrono>
#include <thread>
#include <utility>

#include "cascadekv/errors.h"

namespace cascadekv::cuda {
namespace {

/// The driver tells of a graph's end on a thread of its own, some time after the graph is destroyed.
constexpr std::chrono::milliseconds kGraphReleaseTime{250};

/// A graph's callback may not call CUDA.
thread_local bool is_in_graph_callback = false;

/// While a blocking stream is being captured, any use of the default stream would invalidate the capture.
bool is_default_stream_usable() {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(nullptr, &status) != cudaErrorStreamCaptureImplicit;
}

}  // namespace

bool Block::is_in_graph() const {
  if (graphs_ == 0) return false;
  const auto deadline = std::chrono::steady_clock::now() + kGraphReleaseTime;
  while (graphs_ > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return graphs_ > 0;
}

void Block::begin_use(const ContextScope& scope, cudaStream_t stream) {
  unsigned long long id = kDefaultStream;
  if (stream != nullptr || !scope.is_primary()) check(cudaStreamGetId(stream, &id), "query a stream");
  if (id != last_stream_) last_use().precede(stream);
  last_stream_ = id;
}

void Block::end_use(cudaStream_t stream) {
  is_unrecorded_ = last_stream_ == kDefaultStream;
  if (!is_unrecorded_) last_use_.record(stream);
}

const Event& Block::last_use() {
  if (is_unrecorded_) {
    const ContextScope scope(device_, ContextScope::Kind::primary);
    last_use_.record(nullptr);
    is_unrecorded_ = false;
  }
  return last_use_;
}

PlanMemory::PlanMemory(int device) : device_(device), pool_(device), uploader_(device) {
  check(cudaStreamCreateWithFlags(&beside_capture_, cudaStreamNonBlocking), "create a stream");
  check(cudaStreamCreateWithFlags(&reclaiming_, cudaStreamNonBlocking), "create a stream");
}

std::shared_ptr<Block> PlanMemory::allocate(const ContextScope& scope, size_t bytes, cudaStream_t stream) {
  reclaim();
  std::shared_ptr<Block> block(new Block(device_, bytes), [this](Block* dropped) { retire(dropped); });
  block->use(scope, stream, [&] { block->data_ = static_cast<std::byte*>(pool_.take(bytes, stream)); });
  return block;
}

void PlanMemory::retire(Block* block) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    block->next_retired_ = std::exchange(retired_, block);
  }
  if (!is_in_graph_callback) reclaim();
}

void PlanMemory::reclaim() noexcept try {
  const ContextScope scope(device_, ContextScope::Kind::primary);
  const OutsideCapture outside;
  while (is_default_stream_usable()) {
    std::unique_ptr<Block> block;
    {
      const std::scoped_lock lock(mutex_);
      if (retired_ == nullptr) return;
      block.reset(std::exchange(retired_, retired_->next_retired_));
    }
    block->last_use().precede(reclaiming_);
    if (block->data_ != nullptr) pool_.give_back(block->data_, reclaiming_);
  }
} catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the driver has failed or is shutting down.
}

void PlanMemory::lend_to_graph(const std::shared_ptr<Block>& block, cudaGraph_t graph) {
  const OutsideCapture outside;
  using Loan = std::shared_ptr<Block>;
  const auto end_loan = [](void* erased) {
    auto* loan = static_cast<Loan*>(erased);
    --(*loan)->graphs_;
    is_in_graph_callback = true;
    delete loan;
    is_in_graph_callback = false;
  };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Loan(block), end_loan, 1, cudaUserObjectNoDestructorSync),
        "tie a plan to a graph");
  ++block->graphs_;
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "tie a plan to a graph");
}

std::byte* PlanMemory::graph_scratch(const ContextScope& scope, Capture capture, cudaStream_t stream,
                                     size_t bytes, size_t zeroed) {
  const std::pair key(capture.id, stream);
  std::shared_ptr<Block> block;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(scratches_, [](const auto& entry) { return entry.second.expired(); });
    block = scratches_[key].lock();
  }
  if (block && block->bytes() >= bytes) return block->data();

  const OutsideCapture outside;
  block = allocate(scope, bytes, beside_capture_);
  check(cudaMemsetAsync(block->data(), 0, zeroed, beside_capture_), "clear memory for a graph");
  check(cudaStreamSynchronize(beside_capture_), "clear memory for a graph");
  lend_to_graph(block, capture.graph);
  const std::scoped_lock lock(mutex_);
  scratches_[key] = block;
  return block->data();
}

}  // namespace cascadekv::cuda
