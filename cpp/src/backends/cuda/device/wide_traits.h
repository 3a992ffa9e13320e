// The tile shape of the kernel for heads that are wider than those of a family's own tile shapes.
#pragma once

#include "contract/common.h"

namespace cascadekv::cuda::wide {

inline constexpr int kQkDim = kMaxQkDim;
inline constexpr int kVDim = kMaxVDim;
inline constexpr int kWarpgroups = 2;  ///< Each has all the rows, and a part of V's channels.
inline constexpr int kWarpRows = 16;
inline constexpr int kTileRows = 4 * kWarpRows;
inline constexpr int kSpanKeys = 8192;  ///< See carry.cuh.

/// One tile of Q, and two of a step's keys or values.
constexpr int shared_bytes(int step_keys) { return 2 * kQkDim * (kTileRows + 2 * step_keys); }

}  // namespace cascadekv::cuda::wide
