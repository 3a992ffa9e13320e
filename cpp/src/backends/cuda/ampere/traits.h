// The tile shapes of the Ampere kernel. Every other file reads them from here.
#pragma once

#include <array>

#include "backends/cuda/backward_tasks.h"
#include "backends/cuda/padding.h"

namespace cascadekv::cuda::ampere {

inline constexpr int kWarps = 4;
inline constexpr int kWarpRows = 16;  ///< The M of mma.sync.
inline constexpr int kTileRows = kWarps * kWarpRows;
/// See carry.cuh. Half of Hopper's, to allow for older tensor cores that keep one bit less of each product.
inline constexpr int kSpanKeys = 8192;

struct TileShape {
  int qk_dim;
  int v_dim;
  int keys;  ///< In one step.
  /// The compiler is told to leave registers for this many on an SM. Left alone, it gives up speed for more.
  int blocks;

  /// One tile of Q and two each of K and V, in 16 bits.
  [[nodiscard]] constexpr int shared_bytes() const {
    return 2 * (kTileRows * qk_dim + 2 * keys * (qk_dim + v_dim));
  }
};

/// Each is instantiated in a file of its own, such as dim64.cu.
inline constexpr std::array<TileShape, 3> kTileShapes{{
    // qk_dim, v_dim, keys, blocks
    {64, 64, 64, 3},
    {128, 128, 64, 2},
    {256, 256, 32, 2},
}};

inline constexpr int kWideKeys = 32;  ///< In a step of device/wide_heads.cuh.

inline constexpr std::array<BackwardShape, 3> kBackwardShapes{{
    // dim, warpgroups, columns
    {64, 1, 64},
    {128, 1, 32},
    {256, 1, 32},  // Too large for cards with 100 KB of shared memory.
}};

}  // namespace cascadekv::cuda::ampere
