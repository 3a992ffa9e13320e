// The tensor-core kernels pad each head dim with zeros, to the width of one of their tile shapes.
#pragma once

#include <algorithm>
#include <cstddef>

namespace cascadekv::cuda {

inline constexpr int kMmaRows = 16;  ///< The M of mma.sync, and a warp's rows of a wgmma.

/// The first of a family's tile shapes that takes these dims. If none does, the number of shapes.
template <typename Shapes>
constexpr std::size_t shape_index(const Shapes& shapes, int qk_dim, int v_dim) {
  const auto takes = [&](const auto& shape) { return qk_dim <= shape.qk_dim && v_dim <= shape.v_dim; };
  return std::find_if(shapes.begin(), shapes.end(), takes) - shapes.begin();
}

}  // namespace cascadekv::cuda
