// Copies pages in every layer of a cache with one launch: blockIdx is (part of a page, copy, array).
#include <algorithm>

#include "backends/cuda/cache_writes.h"
#include "backends/cuda/device/launch.cuh"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBytesPerBlock = 32 << 10;

/// The lists travel as kernel parameters, so they need no device memory and no wait.
struct Lists {
  static constexpr size_t kMostArrays = 256;
  static constexpr size_t kMostCopies = 1024;

  PageArrays arrays[kMostArrays];
  PageCopy copies[kMostCopies];
};

template <typename Word>
__device__ void copy_words(std::byte* target, const std::byte* source, int64_t bytes) {
#pragma unroll 4
  for (int64_t word = threadIdx.x; word < bytes / int64_t{sizeof(Word)}; word += kThreads) {
    reinterpret_cast<Word*>(target)[word] = reinterpret_cast<const Word*>(source)[word];
  }
}

__global__ __launch_bounds__(kThreads) void copy_pages_kernel(const __grid_constant__ Lists lists) {
  let_next_kernel_start();
  const PageArrays& arrays = lists.arrays[blockIdx.z];
  const PageCopy& copy = lists.copies[blockIdx.y];
  const int64_t first = blockIdx.x * kBytesPerBlock;
  const int64_t bytes = min(int64_t{kBytesPerBlock}, arrays.page_bytes - first);
  const auto* source =
      static_cast<const std::byte*>(arrays.source) + copy.source * arrays.page_stride + first;
  auto* target = static_cast<std::byte*>(arrays.target) + copy.target * arrays.page_stride + first;
  wait_for_earlier_kernels();
  if ((reinterpret_cast<std::uintptr_t>(source) | reinterpret_cast<std::uintptr_t>(target) | bytes) % 16 ==
      0) {
    copy_words<uint4>(target, source, bytes);
  } else {
    copy_words<std::byte>(target, source, bytes);
  }
}

}  // namespace

void copy_pages(const PageCopyArguments& arguments, const Queue& queue) {
  const auto part = [](auto list, size_t first, size_t most) {
    return list.subspan(first, std::min(most, list.size() - first));
  };
  const int64_t page_bytes = std::ranges::max(arguments.arrays, {}, &PageArrays::page_bytes).page_bytes;
  Lists lists;
  for (size_t array = 0; array < arguments.arrays.size(); array += Lists::kMostArrays) {
    const auto arrays = part(arguments.arrays, array, Lists::kMostArrays);
    std::ranges::copy(arrays, lists.arrays);
    for (size_t copy = 0; copy < arguments.copies.size(); copy += Lists::kMostCopies) {
      const auto copies = part(arguments.copies, copy, Lists::kMostCopies);
      std::ranges::copy(copies, lists.copies);
      const dim3 grid(grid_of(ceil_div(page_bytes, kBytesPerBlock)).x, copies.size(), arrays.size());
      launch<copy_pages_kernel>(queue, {grid, kThreads}, lists);
    }
  }
}

}  // namespace cascadekv::cuda
