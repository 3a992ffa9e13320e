// The tile shapes of the Ampere kernels. Every other file reads them from here.
#pragma once

#include <array>

#include "backends/cuda/backward_tasks.h"
#include "backends/cuda/padding.h"

namespace cascadekv::cuda::ampere {

inline constexpr int kWarps = 4;
/// With one block of rows in each warp.
inline constexpr int kNarrowRows = kWarps * kMmaRows;
inline constexpr int kBlocksPerMultiprocessor = 2;  ///< As registers allow.

struct TileShape {
  int qk_dim;
  int v_dim;
  /// The most in a task. Shared memory cannot feed the tensor cores unless a warp has two blocks of rows.
  int rows;
  int keys;   ///< In one step.
  int tiles;  ///< Of K or V. It is odd: whole steps load while one tile is read.

  /// With the tile of Q, in 16 bits.
  [[nodiscard]] constexpr int shared_bytes() const { return 2 * qk_dim * (rows + tiles * keys); }
};

/// Each is instantiated in a file of its own, such as dim64.cu.
inline constexpr std::array<TileShape, 3> kTileShapes{{
    // qk_dim, v_dim, rows, keys, tiles
    {64, 64, 128, 64, 5},
    {128, 128, 128, 64, 3},
    {256, 256, 64, 32, 3},
}};

/// Of wide_heads.cu, whose two tiles each hold keys or values.
inline constexpr int kWideKeys = 32;
inline constexpr int kWideSharedBytes = 2 * kMaxQkDim * (kNarrowRows + 2 * kWideKeys);

inline constexpr std::array<BackwardShape, 3> kBackwardShapes{{
    // dim, rows, query_step, key_step
    {64, kNarrowRows, 64, 64},
    {128, kNarrowRows, 32, 32},
    {256, kNarrowRows, 32, 32},  // Too large for cards with 100 KB of shared memory.
}};

/// Two owned arrays, and a double buffer of the two streamed ones and of the queries' records.
constexpr int backward_shared_bytes(const BackwardShape& shape) {
  return 2 * 2 * shape.dim * (shape.rows + 2 * std::max(shape.query_step, shape.key_step)) + 1024;
}

}  // namespace cascadekv::cuda::ampere
