#include "backends/cuda/plan_memory.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdint>

namespace cascadekv::cuda {
namespace {

/// Freed memory that the pool keeps, so that one-shot calls do not go back to the driver.
constexpr std::uint64_t kRetainedBytes = std::uint64_t{256} << 20U;
constexpr size_t kSmallestStaging = size_t{16} << 10U;
/// Pinning is slow, so small staging buffers are made several at a time.
constexpr size_t kPinnedAtOnce = size_t{1} << 20U;

unsigned long long id_of(cudaStream_t stream) {
  unsigned long long id = ULLONG_MAX;  // The default stream is never replaced.
  if (stream != nullptr) check(cudaStreamGetId(stream, &id), "query a stream");
  return id;
}

}  // namespace

PlanMemory::PlanMemory(int device) : device_(device) {
  const DeviceScope scope(device);
  const OutsideCapture outside;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  check(cudaMemPoolCreate(&pool_, &properties), "create a memory pool");
  std::uint64_t retained = kRetainedBytes;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &retained), "set up a memory pool");
  // Otherwise an allocation could make its stream wait for another one, to reuse what that will free.
  int no = 0;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowInternalDependencies, &no),
        "set up a memory pool");
  check(cudaStreamCreateWithFlags(&beside_capture_, cudaStreamNonBlocking), "create a stream");
  check(cudaStreamCreateWithFlags(&reclaiming_, cudaStreamNonBlocking), "create a stream");
}

std::shared_ptr<Block> PlanMemory::allocate(size_t bytes, cudaStream_t stream) {
  std::vector<std::shared_ptr<Block>> returned;
  {
    const std::scoped_lock lock(returned_mutex_);
    returned.swap(returned_);
  }
  returned.clear();
  return std::make_shared<Block>(*this, bytes, stream);
}

PlanMemory::Staging& PlanMemory::idle_staging(size_t bytes) {
  const size_t size = std::bit_ceil(std::max(bytes, kSmallestStaging));
  auto oldest = std::ranges::find(stagings_, size, &Staging::bytes);
  if (oldest == stagings_.end() || cudaEventQuery(oldest->copied.get()) != cudaSuccess) {
    void* pinned = nullptr;
    const size_t total = std::max(size, kPinnedAtOnce);
    check(cudaMallocHost(&pinned, total), "allocate pinned memory for a plan");
    for (size_t offset = 0; offset < total; offset += size) {
      stagings_.emplace_front(static_cast<std::byte*>(pinned) + offset, size);
    }
    oldest = stagings_.begin();
  }
  stagings_.splice(stagings_.end(), stagings_, oldest);
  return *oldest;
}

void PlanMemory::upload(Block& block, size_t bytes, const std::function<void(std::byte*)>& fill,
                        cudaStream_t stream) {
  const std::scoped_lock lock(staging_mutex_);
  Staging& staging = idle_staging(bytes);
  fill(staging.data);
  block.use(stream, [&] {
    check(cudaMemcpyAsync(block.data(), staging.data, bytes, cudaMemcpyHostToDevice, stream),
          "upload a plan");
    staging.copied.record(stream);
  });
}

Block::Block(PlanMemory& memory, size_t bytes, cudaStream_t stream)
    : memory_(memory), bytes_(bytes), last_stream_id_(id_of(stream)) {
  use(stream, [&] {
    check(cudaMallocFromPoolAsync(&data_, bytes, memory.pool_, stream), "allocate a plan's workspace");
  });
}

Block::~Block() {
  const DeviceScope scope(memory_.device_);
  const OutsideCapture outside;
  if (cudaStreamWaitEvent(memory_.reclaiming_, last_use_.get()) == cudaSuccess)
    cudaFreeAsync(data_, memory_.reclaiming_);
}

void Block::lend_to(cudaGraph_t graph) {
  const OutsideCapture outside;
  // A capture cannot depend on work outside it, so the upload has to be over.
  check(cudaEventSynchronize(last_use_.get()), "finish uploading a plan");
  is_in_graph_ = true;

  using Loan = std::shared_ptr<Block>;
  const auto give_back = [](void* erased) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(erased));
    PlanMemory& memory = (*loan)->memory_;
    const std::scoped_lock lock(memory.returned_mutex_);
    memory.returned_.push_back(std::move(*loan));
  };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Loan(shared_from_this()), give_back, 1,
                             cudaUserObjectNoDestructorSync),
        "tie a plan to a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "tie a plan to a graph");
}

void Block::follow_last_use(cudaStream_t stream) {
  const unsigned long long id = id_of(stream);
  if (id != last_stream_id_) last_use_.delay(stream);
  last_stream_id_ = id;
}

}  // namespace cascadekv::cuda
