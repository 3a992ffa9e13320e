// What the kernels' work costs, in nanoseconds, for the planner's machine model. These are an H100's values.
// `python -m benchmarks.costs` measures them on another card, and prints a table to paste over this one.
#pragma once

namespace cascadekv::cuda::costs {

/// What one worker spends on one task at dim 128, when memory is no limit.
struct TileCost {
  double per_key;
  double per_task;
};

// The table starts here.
inline constexpr TileCost kHopperThin{7, 400};
inline constexpr TileCost kHopperNarrow{10, 400};
inline constexpr TileCost kHopperWide{12.35, 3000};
inline constexpr TileCost kHopperFloat8Thin{8, 400};
inline constexpr TileCost kHopperFloat8Narrow{10, 400};
inline constexpr TileCost kHopperFloat8Wide{13, 3000};
inline constexpr TileCost kAmpereThin{28, 2500};
inline constexpr TileCost kAmpereNarrow{32, 3000};
inline constexpr TileCost kAmpereWide{46, 4000};
inline constexpr TileCost kGeneralNarrow{90, 3000};
inline constexpr TileCost kGeneralWide{150, 4000};
inline constexpr double kHopperDim64Ratio = 0.7;
inline constexpr double kRereadCost = 0.57;
inline constexpr double kTopSpeedup = 3;
inline constexpr double kPartialBandwidthRatio = 0.6;
inline constexpr double kMergeStart = 3000;
inline constexpr double kSmallMergeStart = 800;
// The table ends here.
//
// kHopperDim64Ratio is the cost of a key at dim 64 over that at dim 128. It is more than a half, because the
// softmax does not shrink with the dim. kPartialBandwidthRatio is partial_bytes_per_ns over bytes_per_ns.
// MachineModel explains the other scalars.

/// For heads wider than 256. Hopper's are from traces of its tasks, and Ampere's from counts of instructions.
inline constexpr TileCost kHopperWideHeadsThin{26, 2500};
inline constexpr TileCost kHopperWideHeads{29, 7000};
/// Unless they are latent. K and V then have one stage each, so loads and products take turns.
inline constexpr TileCost kHopperWideValuesThin{42, 2500};
inline constexpr TileCost kHopperWideValues{44, 7000};
inline constexpr TileCost kAmpereWideHeadsNarrow{40, 4000};
inline constexpr TileCost kAmpereWideHeads{80, 5000};

/// In place of kPartialBandwidthRatio. An Ampere block loads nothing while it stores a partial state.
inline constexpr double kAmperePartialBandwidthRatio = 0.36;

/// The fraction by which a kernel is slower when it has to gather its keys one by one.
inline constexpr double kGatherSlowdown = 0.08;

/// By what fraction one worker may be slower than the rest. No call shows one worker's time, so it is not
/// fitted.
inline constexpr double kUnevenness = 0.15;

}  // namespace cascadekv::cuda::costs
