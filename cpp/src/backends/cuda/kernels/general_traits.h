// The tile shape of the general kernel. Every other file reads it from here.
#pragma once

namespace cascadekv::cuda::general {

inline constexpr int kWarps = 4;
inline constexpr int kWarpRows = 4;
inline constexpr int kTileRows = kWarps * kWarpRows;
inline constexpr int kKeysPerStep = 32;     ///< One for each lane.
inline constexpr int kChunkChannels = 128;  ///< Staged in shared memory at a time: four for each lane.
inline constexpr int kBlocksPerMultiprocessor = 4;
/// See carry.cuh. Adding a step rounds by up to 2^-24 of an accumulator, so a span loses at most 2^-16.
inline constexpr int kSpanKeys = 8192;

}  // namespace cascadekv::cuda::general
