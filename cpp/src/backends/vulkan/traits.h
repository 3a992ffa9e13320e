// The shapes and costs of each family of attention shaders. Costs are nanoseconds of one workgroup on an
// H100, with K and V of kMeasuredDim channels each.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "backends/vulkan/pipelines.h"
#include "contract/machine_model.h"

namespace cascadekv::vulkan {

inline constexpr double kMeasuredDim = 128;
inline constexpr double kMergeStartTime = 4000;
/// The share of memory bandwidth at which partial states are written and merged.
inline constexpr double kPartialBandwidthShare = 0.6;
/// The passes of a task are added in float32, which loses up to a relative 2e-5 over this many.
inline constexpr int32_t kMaxPasses = 512;

/// shaders/attend_portable.comp
struct PortableTraits {
  static constexpr std::string_view kName = "portable";
  static constexpr int32_t kGroupsPerCore = 4;
  static constexpr int32_t kMinPaddedDim = 64;
  static constexpr std::array kTiles{TileClass{4, 40, 5000}, TileClass{8, 60, 5000},
                                     TileClass{16, 100, 5000}};
  /// Each tile is a pipeline of its own, which may round differently and takes a software driver seconds to
  /// compile. So that driver, and a batch-invariant plan, get only the widest that fits, up to this.
  static constexpr int32_t kOnlyTileRows = 8;

  /// A thread adds up to 1,024 values in a row, which keeps its float32 sum within the accuracy bound.
  static constexpr int32_t pass_keys(int32_t padded_dim) { return padded_dim > 256 ? 1024 : 2048; }

  /// For each row its channels, its logits and its small records; and an address for each thread.
  static constexpr uint32_t shared_bytes(int32_t rows, int32_t padded_dim) {
    return rows * (4 * padded_dim + 4 * kPortableThreads + 128) + 8 * kPortableThreads;
  }
};

static_assert(PortableTraits::shared_bytes(PortableTraits::kTiles[0].rows, kMaxQkDim) <=
              kPortableSharedBytes);

/// shaders/attend_cooperative.glsl
struct CooperativeTraits {
  static constexpr std::string_view kName = "cooperative";
  static constexpr int32_t kGroupsPerCore = 2;
  static constexpr int32_t kSubgroups = 4;
  static constexpr int32_t kMaxDim = 256;
  static constexpr int32_t kDimStep = 32;
  /// Here `rows` counts the subgroups that have any. Each has the m rows of a matrix.
  static constexpr std::array kTiles{TileClass{1, 25, 4000}, TileClass{2, 30, 4500},
                                     TileClass{kSubgroups, 42, 5000}};
  /// The share of the time per key that does not depend on the dim.
  static constexpr double kSoftmaxShare = 0.2;

  /// Wider heads leave few registers, so they take the narrowest matrices, which allow a shorter step.
  static constexpr int32_t kMaxDimForWideMatrices = 128;
  /// A step is 4n keys if a key has at most this many bytes, and otherwise 2n. It must be enough loads to
  /// keep memory busy, and few enough to wait in registers.
  static constexpr int32_t kMaxKeyBytesForLongStep = 128;

  /// On AMD, a matrix of queries takes 8 registers of every lane. Past this dim they would spill, so all but
  /// kHeldDim channels stay in shared memory.
  static constexpr int32_t kMaxDimForHeldQueries = 160;
  static constexpr int32_t kHeldDim = 128;

  static constexpr uint32_t shared_bytes(const Specialization& constants) {
    const int32_t tiles = std::max(constants.rows, 2 * constants.step_keys) * (constants.padded_dim / 8 + 1);
    const int32_t scratch = constants.rows * (constants.n / 4 + 1);
    const int32_t addresses = constants.threads;
    const int32_t parked = constants.parked_dim == 0 ? 0 : constants.rows * (constants.parked_dim / 8 + 1);
    return 16 * (tiles + parked + scratch + addresses);
  }
};

}  // namespace cascadekv::vulkan
