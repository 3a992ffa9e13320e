// The tensor-core kernels pad each head dim with zeros, to the width of one of their tile shapes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

namespace cascadekv::cuda {

constexpr int padded_dim(int dim) { return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(dim))); }

/// The least dim that is padded to `padded`.
constexpr int least_dim(int padded) { return padded == 64 ? 1 : padded / 2 + 1; }

/// Which of a family's tile shapes takes these dims. If none does, the number of shapes.
template <typename Shapes>
constexpr std::size_t shape_index(const Shapes& shapes, int qk_dim, int v_dim) {
  const auto takes = [&](const auto& shape) {
    return shape.qk_dim == padded_dim(qk_dim) && shape.v_dim == padded_dim(v_dim);
  };
  return std::find_if(shapes.begin(), shapes.end(), takes) - shapes.begin();
}

}  // namespace cascadekv::cuda
