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
inline constexpr int kSubtileKeys = 16;  ///< The K of wgmma.

/// A short item is too small to fill a step, so one task takes it for several KV heads, a warp for each.
inline constexpr int kPackedHeads = 4;
inline constexpr int kPackedRows = kConsumerRows / kPackedHeads;
inline constexpr int kMaxPackedKeys = 64;

struct TileShape {
  int qk_dim;
  int v_dim;
  int keys;           ///< In one step.
  int stages;         ///< Of the K pipeline, and of the V pipeline.
  int float8_stages;  ///< The same with float8, whose staging buffers take the room of some stages.
  int staged_steps;   ///< Steps of float8 that are in flight, or wait to be widened.
  /// For each thread, with TMA. 208 and 40 leave the SM enough for one block of the merge kernel.
  int consumer_registers;
  int producer_registers;

  /// Such shapes take no float8, and have only the basic variants.
  [[nodiscard]] constexpr bool is_unequal() const { return qk_dim != v_dim; }
  /// The output does not fit in one consumer's registers, so both have all the rows and half of the channels.
  [[nodiscard]] constexpr bool is_wide() const { return v_dim > 256; }
  [[nodiscard]] constexpr int rows() const { return is_wide() ? kConsumerRows : kTileRows; }
};

/// Each is instantiated in a file of its own, such as dim64.cu.
inline constexpr std::array<TileShape, 5> kTileShapes{{
    // qk_dim, v_dim, keys, stages, float8_stages, staged_steps, registers
    {64, 64, 128, 6, 3, 3, 208, 40},
    {128, 128, 128, 3, 2, 2, 208, 40},
    {192, 128, 128, 2, 0, 0, 208, 40},
    {256, 256, 64, 2, 2, 1, 224, 56},
    {576, 512, 64, 1, 0, 0, 224, 56},
}};

/// If no shape takes these, the number of shapes.
constexpr std::size_t shape_index_for(int qk_dim, int v_dim, DType kv_dtype) {
  if (kv_dtype == DType::float8_e4m3fn) qk_dim = v_dim = std::max(qk_dim, v_dim);
  const std::size_t index = shape_index(kTileShapes, qk_dim, v_dim);
  const bool lacks_float8 = index < kTileShapes.size() && kTileShapes[index].is_unequal();
  return kv_dtype == DType::float8_e4m3fn && lacks_float8 ? kTileShapes.size() : index;
}

inline constexpr std::array<BackwardShape, 3> kBackwardShapes{{
    // dim, rows, query_step, key_step
    {64, kTileRows, 64, 128},
    {128, kTileRows, 64, 128},
    {256, kTileRows, 32, 32},
}};

/// Whether the dQ of a step's queries is made of blocks, at most one for each consumer.
constexpr bool can_add_grad_q(const BackwardShape& shape) {
  return shape.query_step == kGradQBlock && shape.dim <= kConsumers * kGradQBlock;
}

/// How K and V reach shared memory.
enum class KvPath : std::uint8_t {
  tma,     ///< By TMA, which needs pages that no box crosses.
  gather,  ///< By cp.async, from a warpgroup of its own.
};

struct Variant {
  std::string_view name;
  KvPath path;
  Features features;
  bool is_basic = false;
  bool is_float8 = false;
};

/// A run takes the first that can load its cache and includes its features. Rare forms share the `all`
/// variants, since each row here costs six kernels or more.
inline constexpr std::array<Variant, 10> kVariants{{
    {"tma+short", KvPath::tma, Features::none},  // Even unused, the carry costs 0.1 us a launch.
    {"tma", KvPath::tma, Features::carry, true},
    {"tma+softcap", KvPath::tma, Features::carry | Features::softcap},
    {"tma+mask", KvPath::tma, Features::carry | Features::mask},
    {"tma+bias", KvPath::tma, Features::carry | Features::bias},
    {"tma+all", KvPath::tma, Features::all, true},
    {"gather", KvPath::gather, Features::carry},
    {"gather+all", KvPath::gather, Features::all, true},
    {"float8", KvPath::tma, Features::carry | Features::scales, false, true},
    {"float8+all", KvPath::gather, Features::all, false, true},
}};

/// Everything about one kernel that is known at compile time.
template <DType kDTypeOfQ, int kPaddedQkDim, int kPaddedVDim, bool kVIsInK, std::size_t kVariantIndex>
struct KernelTraits {
  static constexpr DType kDType = kDTypeOfQ;
  static constexpr int kQkDim = kPaddedQkDim;
  static constexpr int kVDim = kPaddedVDim;
  /// V is the start of K, so only K is loaded, into twice the stages.
  static constexpr bool kIsLatent = kVIsInK;
  static constexpr Variant kVariant = kVariants[kVariantIndex];
  static constexpr Features kFeatures = kVariant.features;
  static constexpr bool kGathers = kVariant.path == KvPath::gather;
  /// float8 lands in staging tiles, and is widened from there.
  static constexpr bool kWidens = kVariant.is_float8;
  /// Of P and V. float8 widens to float16 in a quarter of the instructions that bfloat16 takes.
  static constexpr DType kPvDType = kWidens ? DType::float16 : kDType;

  static constexpr TileShape kShape = kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)];
  static constexpr bool kIsWide = kShape.is_wide();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kWidens ? kShape.float8_stages : kShape.stages * (kIsLatent ? 2 : 1);
  static constexpr int kStagedSteps = kWidens ? kShape.staged_steps : 0;
  /// Other variants have no room for the code, so they take the heads of a short item one by one.
  static constexpr bool kPacksHeads = includes(Features::carry, kFeatures) && kQkDim <= 128;

  /// Warpgroup 0 schedules and produces, the next kConsumers consume, and a helper may gather or widen.
  static constexpr bool kHasHelper = kGathers || kWidens;
  static constexpr int kWarpgroups = 1 + kConsumers + (kHasHelper ? 1 : 0);
  /// Four warpgroups take all of the SM's registers.
  static constexpr int kConsumerRegisters = kHasHelper ? 208 : kShape.consumer_registers;
  static constexpr int kProducerRegisters = kHasHelper ? 40 : kShape.producer_registers;
  static constexpr int kHelperRegisters = kHasHelper ? 56 : 0;
  /// Whether consumers start on P while the last one is still in use. That takes registers, and gains nothing
  /// beside a soft cap.
  static constexpr bool kSpeculates = !includes(kFeatures, Features::softcap) && (kVDim < 256 || !kHasHelper);
  static constexpr int kRegistersAtLaunch =
      (kProducerRegisters + kConsumers * kConsumerRegisters + kHelperRegisters) / kWarpgroups;
  static_assert(kRegistersAtLaunch % 8 == 0);
};

}  // namespace cascadekv::cuda::hopper
