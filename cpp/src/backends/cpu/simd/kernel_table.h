// Builds the kernels over one vector layer.
#pragma once

#include "backends/cpu/simd/streaming.h"
#include "backends/cpu/simd/wide.h"

namespace cascadekv::cpu {

template <typename Isa>
struct KernelTable {
  using Math = VectorMath<Isa>;

  static void attend_streaming(const Run& run, const WorkItem& item) {
    Math::with_element(run.arguments.cache.dtype, [&]<typename Element>(Element) {
      StreamingAttention<Isa, Element>(run, item).attend(kKernels);
    });
  }

  static void attend_wide(const Run& run, const Task& task) {
    Math::with_element(run.arguments.cache.dtype, [&]<typename Element>(Element) {
      WideAttention<Isa, Element>(run, task).attend(kKernels);
    });
  }

  static constexpr Kernels kKernels{Isa::kName,  Isa::kLanes,      attend_streaming,
                                    attend_wide, Math::accumulate, Math::narrow};
};

}  // namespace cascadekv::cpu
