// Copies or quantizes new tokens into a cache, one block for each token.
#include "backends/cuda/alignment.h"
#include "backends/cuda/cache_writes.h"
#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/device/launch.cuh"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 128;

/// Slots from the host travel as parameters, so they need no device memory and no wait.
struct Batch {
  static constexpr int kMostSlots = 256;

  AppendArguments arguments;
  int64_t* bad_slot;
  int first_token;
  int64_t host_slots[kMostSlots];
};

/// Calls store(pages, their offset, new rows, their offset, scale) for each vector of the block's token.
template <int kWidth, typename Store>
__device__ __forceinline__ void for_each_vector(const Batch& batch, Store store) {
  const AppendArguments& arguments = batch.arguments;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const CacheView& cache = arguments.cache;
  const int token = batch.first_token + blockIdx.x;
  const int64_t slot = arguments.has_host_slots ? batch.host_slots[blockIdx.x] : arguments.slots[token];
  const int64_t page = slot / cache.page_size;
  if (slot < 0 || page >= cache.pages) {
    if (slot != -1 && threadIdx.x == 0) *batch.bad_slot = slot;
    return;
  }

  const int vectors_per_head = max(cache.qk_dim, cache.v_dim) / kWidth;
  for (int64_t vector = threadIdx.x; vector < int64_t{cache.kv_heads} * vectors_per_head;
       vector += kThreads) {
    const auto head = static_cast<int>(vector / vectors_per_head);
    const auto channel = static_cast<int>(vector % vectors_per_head * kWidth);
    const auto visit = [&](const PagesView& to, const RowsView& from, const HeadScales& scales) {
      store(to.data, to.offset(page, slot % cache.page_size, head) + to.channel_offset(channel), from,
            from.offset(token, head) + channel, scales[head]);
    };
    if (channel < cache.qk_dim) visit(cache.k, arguments.k, cache.k_scale);
    if (channel < cache.v_dim) visit(cache.v, arguments.v, cache.v_scale);
  }
}

template <typename Bits, int kWidth>
__global__ __launch_bounds__(kThreads) void copy_kernel(const __grid_constant__ Batch batch) {
  for_each_vector<kWidth>(batch, [](void* pages, int64_t to, const RowsView& rows, int64_t from, float) {
    *reinterpret_cast<Vector<Bits, kWidth>*>(static_cast<Bits*>(pages) + to) =
        *reinterpret_cast<const Vector<Bits, kWidth>*>(static_cast<const Bits*>(rows.data) + from);
  });
}

template <int kWidth>
__global__ __launch_bounds__(kThreads) void quantize_kernel(const __grid_constant__ Batch batch) {
  for_each_vector<kWidth>(batch, [](void* pages, int64_t to, const RowsView& rows, int64_t from,
                                    float scale) {
    float values[kWidth];
    load_floats(values, rows.data, rows.dtype, from);
    Vector<std::uint8_t, kWidth> stored;
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      stored.items[index] = __nv_cvt_float_to_fp8(__fdiv_rn(values[index], scale), __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<decltype(stored)*>(static_cast<std::uint8_t*>(pages) + to) = stored;
  });
}

/// kVectors moves kWidth elements at a time, and kElements moves one.
template <auto kVectors, auto kElements, int kWidth>
void launch_either(const AppendArguments& arguments, int64_t* bad_slot, const Queue& queue) {
  const bool has_vectors = is_aligned(arguments.cache, kWidth) && is_aligned(arguments.k, kWidth) &&
                           is_aligned(arguments.v, kWidth);
  const int most = arguments.has_host_slots ? Batch::kMostSlots : arguments.tokens;
  for (Batch batch{arguments, bad_slot, 0, {}}; batch.first_token < arguments.tokens;
       batch.first_token += most) {
    const int tokens = std::min(most, arguments.tokens - batch.first_token);
    for (int token = 0; arguments.has_host_slots && token < tokens; ++token) {
      batch.host_slots[token] = arguments.slots[batch.first_token + token];
    }
    const Geometry geometry{grid_of(tokens), kThreads};
    has_vectors ? launch<kVectors>(queue, geometry, batch) : launch<kElements>(queue, geometry, batch);
  }
}

template <typename Bits, int kWidth = 16 / sizeof(Bits)>
void copy(const AppendArguments& arguments, int64_t* bad_slot, const Queue& queue) {
  launch_either<copy_kernel<Bits, kWidth>, copy_kernel<Bits, 1>, kWidth>(arguments, bad_slot, queue);
}

}  // namespace

void append(const AppendArguments& arguments, int64_t* bad_slot, const Queue& queue) {
  if (arguments.k.dtype != arguments.cache.dtype) {
    launch_either<quantize_kernel<8>, quantize_kernel<1>, 8>(arguments, bad_slot, queue);
    return;
  }
  switch (size_of(arguments.cache.dtype)) {
    case 1: return copy<std::uint8_t>(arguments, bad_slot, queue);
    case 2: return copy<std::uint16_t>(arguments, bad_slot, queue);
    default: return copy<std::uint32_t>(arguments, bad_slot, queue);
  }
}

}  // namespace cascadekv::cuda
