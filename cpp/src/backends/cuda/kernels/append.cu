// Copies new tokens into a cache, one block for each token.
#include "backends/cuda/alignment.h"
#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/launchers.h"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 128;

template <typename Bits, int kWidth>
__global__ __launch_bounds__(kThreads) void append_kernel(const __grid_constant__ AppendArguments arguments) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const CacheView& cache = arguments.cache;
  const int token = blockIdx.x;
  const int64_t slot = arguments.slots[token];
  const int64_t page = slot / cache.page_size;
  if (slot < 0 || page >= cache.pages) return;

  const int vectors_per_head = cache.dim / kWidth;
  for (int64_t vector = threadIdx.x; vector < int64_t{cache.kv_heads} * vectors_per_head;
       vector += kThreads) {
    const auto head = static_cast<int>(vector / vectors_per_head);
    const auto channel = static_cast<int>(vector % vectors_per_head * kWidth);
    const auto copy = [&](const PagesView& to, const RowsView& from) {
      Bits* target = static_cast<Bits*>(to.data) + to.offset(page, slot % cache.page_size, head) +
                     to.channel_offset(channel);
      const Bits* source = static_cast<const Bits*>(from.data) + from.offset(token, head) + channel;
      *reinterpret_cast<Vector<Bits, kWidth>*>(target) =
          *reinterpret_cast<const Vector<Bits, kWidth>*>(source);
    };
    copy(cache.k, arguments.k);
    copy(cache.v, arguments.v);
  }
}

template <typename Bits>
void launch_append(const AppendArguments& arguments, const Queue& queue) {
  constexpr int kWidth = 16 / sizeof(Bits);
  const Geometry geometry{grid_of(arguments.tokens), kThreads};
  if (is_aligned(arguments.cache, kWidth) && is_aligned(arguments.k, kWidth) &&
      is_aligned(arguments.v, kWidth)) {
    launch<append_kernel<Bits, kWidth>>(queue, geometry, arguments);
  } else {
    launch<append_kernel<Bits, 1>>(queue, geometry, arguments);
  }
}

}  // namespace

void append(const AppendArguments& arguments, const Queue& queue) {
  if (size_of(arguments.cache.dtype) == 2) {
    launch_append<std::uint16_t>(arguments, queue);
  } else {
    launch_append<std::uint32_t>(arguments, queue);
  }
}

}  // namespace cascadekv::cuda
