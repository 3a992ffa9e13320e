// Builds the kernels over one vector layer.
#pragma once

#include "backends/cpu/simd/backward.h"
#include "backends/cpu/simd/streaming.h"
#include "backends/cpu/simd/wide.h"

namespace cascadekv::cpu {

template <typename Isa>
struct KernelTable {
  using Math = VectorMath<Isa>;

  static void attend_streaming(const Run& run, const Task& task) {
    // Heads that are stored together are read together.
    const CacheView& cache = run.arguments.cache;
    const int32_t heads = cache.k.head_stride < cache.k.slot_stride ? cache.kv_heads : 1;
    Math::with_cache_element(cache.dtype, [&]<typename Element>(Element) {
      for (int32_t first = 0; first < cache.kv_heads; first += heads) {
        StreamingAttention<Isa, Element>(run, task.item, first, heads).attend(kKernels);
      }
    });
  }

  static void attend_wide(const Run& run, const Task& task) {
    Math::with_cache_element(run.arguments.cache.dtype, [&]<typename Element>(Element) {
      WideAttention<Isa, Element>(run, task).attend(kKernels);
    });
  }

  template <Owned kOwned>
  static void backward(const BackwardRun& run, int32_t kv_head, int64_t first, int32_t count) {
    BackwardTile<Isa, kOwned>(run, kv_head, first, count).compute();
  }

  static WideTraits wide_traits(const Heads& /*heads*/) { return {Isa::kLanes, Isa::kLanes, kFloat32Rates}; }

  static constexpr Kernels kKernels{
      Isa::kName,       Isa::kLanes,  attend_streaming, attend_wide,           wide_traits,
      Math::accumulate, Math::narrow, Math::quantize,   backward<Owned::keys>, backward<Owned::queries>};
};

}  // namespace cascadekv::cpu
