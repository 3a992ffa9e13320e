// The tile shapes and the variants of the Hopper kernel. Every other file reads them from here.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "backends/cuda/backward_tasks.h"
#include "backends/cuda/device/features.h"
#include "backends/cuda/padding.h"

namespace cascadekv::cuda::hopper {

inline constexpr int kConsumers = 2;                 ///< Warpgroups that run the two products.
inline constexpr int kConsumerRows = 64;             ///< The M of wgmma.
inline constexpr int kThinRows = kConsumerRows / 2;  ///< Up to here, a thread's softmax has one row, not two.
inline constexpr int kTileRows = kConsumers * kConsumerRows;
inline constexpr int kSubtileKeys = 16;  ///< The K of wgmma. Steps start at a multiple of it.

/// See carry.cuh. Adding a key truncates up to 2^-25 of an accumulator, so a span loses at most 2^-11 in
/// float16, and 2^-9 in bfloat16, whose accuracy bound is eight times as wide.
constexpr int span_keys(DType dtype) { return dtype == DType::float16 ? 16384 : 65536; }

struct TileShape {
  int qk_dim;
  int v_dim;
  int keys;             ///< In one step.
  int short_task_keys;  ///< A task of up to this many keys scores only that many. 0: no room for the code.
  int stages;           ///< Of the K pipeline, and of the V pipeline.
  int float8_stages;    ///< The same with float8, whose staging buffers take the room of some stages.
  int staged_steps;     ///< Steps of float8 that are in flight, or wait to be widened.
  /// For each thread, with TMA. 208 and 40 leave the SM enough for one block of the merge kernel.
  int consumer_registers;
  int producer_registers;
};

/// Each is instantiated in a file of its own, such as dim64.cu.
inline constexpr std::array<TileShape, 3> kTileShapes{{
    // qk_dim, v_dim, keys, short_task_keys, stages, float8_stages, staged_steps, registers
    {64, 64, 128, 32, 6, 4, 4, 208, 40},
    {128, 128, 128, 32, 3, 2, 2, 208, 40},
    {256, 256, 64, 0, 2, 2, 1, 224, 56},
}};

inline constexpr int kWideKeys = 64;  ///< In a step of device/wide_heads.cuh.

inline constexpr std::array<BackwardShape, 3> kBackwardShapes{{
    // dim, warpgroups, columns
    {64, 2, 64},
    {128, 2, 64},
    {256, 2, 32},
}};

/// How K and V reach shared memory.
enum class KvPath : std::uint8_t {
  tma,     ///< By TMA, which needs pages that no box crosses.
  gather,  ///< By cp.async, from a warpgroup of its own.
  float8,  ///< Gathered likewise, then widened to 16 bits.
};

struct Variant {
  std::string_view name;
  KvPath path;
  Features features;
};

/// A run takes the first that has its path and includes its features. Rare forms share the `all` variants,
/// since each row here costs six kernels.
inline constexpr std::array<Variant, 9> kVariants{{
    {"tma+short", KvPath::tma, Features::none},  // Even unused, the carry costs 0.1 us a launch.
    {"tma", KvPath::tma, Features::carry},
    {"tma+softcap", KvPath::tma, Features::carry | Features::softcap},
    {"tma+mask", KvPath::tma, Features::carry | Features::mask},
    {"tma+all", KvPath::tma, Features::all},
    {"gather", KvPath::gather, Features::carry},
    {"gather+all", KvPath::gather, Features::all},
    {"float8", KvPath::float8, Features::carry | Features::scales},
    {"float8+all", KvPath::float8, Features::all},
}};

/// Everything about one kernel that is known at compile time.
template <DType kDTypeOfQ, int kPaddedQkDim, int kPaddedVDim, KvPath kKvPath, Features kItsFeatures>
struct KernelTraits {
  static constexpr DType kDType = kDTypeOfQ;
  static constexpr int kQkDim = kPaddedQkDim;
  static constexpr int kVDim = kPaddedVDim;
  static constexpr KvPath kPath = kKvPath;
  static constexpr Features kFeatures = kItsFeatures;

  static constexpr TileShape kShape = kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)];
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kPath == KvPath::float8 ? kShape.float8_stages : kShape.stages;
  static constexpr int kStagedSteps = kPath == KvPath::float8 ? kShape.staged_steps : 0;
  static constexpr int kShortTaskKeys = includes(Features::carry, kFeatures) ? kShape.short_task_keys : 0;

  /// Warpgroup 0 schedules and produces, the next kConsumers consume, and one more may gather.
  static constexpr bool kGathers = kPath != KvPath::tma;
  static constexpr int kWarpgroups = 1 + kConsumers + (kGathers ? 1 : 0);
  /// Four warpgroups take all of the SM's registers.
  static constexpr int kConsumerRegisters = kGathers ? 208 : kShape.consumer_registers;
  static constexpr int kProducerRegisters = kGathers ? 40 : kShape.producer_registers;
  static constexpr int kGatherRegisters = kGathers ? 56 : 0;
  static constexpr int kRegistersAtLaunch =
      (kProducerRegisters + kConsumers * kConsumerRegisters + kGatherRegisters) / kWarpgroups;
  static_assert(kRegistersAtLaunch % 8 == 0);
};

}  // namespace cascadekv::cuda::hopper
