#include "backends/vulkan/families.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/traits.h"
#include "backends/vulkan/uniforms.h"
#include "contract/forced_family.h"

namespace cascadekv::vulkan {
namespace {

template <typename Traits>
Kernel kernel_without_tiles(const PhysicalDevice& physical, Shader shader, int32_t key_step,
                            int32_t pass_keys) {
  return {.family = Traits::kName,
          .shader = shader,
          .pass_keys = pass_keys,
          .model = {.workers = physical.cores * (physical.is_software() ? 1 : Traits::kGroupsPerCore),
                    .key_step = key_step,
                    .bytes_per_ns = physical.bytes_per_ns(),
                    .partial_bytes_per_ns = kPartialBandwidthShare * physical.bytes_per_ns(),
                    .merge_start = kMergeStartTime,
                    .max_item_keys = kMaxPasses * pass_keys}};
}

/// Both shaders pad K and V to one width, unless K is wider than any V.
int32_t widest_dim(const Heads& heads) { return std::max(heads.qk_dim, heads.v_dim); }

Kernel portable_kernel(const PhysicalDevice& physical, const Heads& heads) {
  using Traits = PortableTraits;
  const auto padded = static_cast<int32_t>(
      std::bit_ceil<uint32_t>(std::clamp(widest_dim(heads), Traits::kMinPaddedDim, kMaxVDim)));
  const int32_t padded_qk = heads.qk_dim > padded ? kMaxQkDim : padded;
  Kernel kernel = kernel_without_tiles<Traits>(physical, shaders::attend_portable, kPortableThreads,
                                               Traits::pass_keys(padded));
  const double slowdown = physical.traits().slowdown;
  const double width = (heads.qk_dim + heads.v_dim) / (2 * kMeasuredDim);
  for (const TileClass& tile : Traits::kTiles) {
    if (Traits::shared_bytes(tile.rows, padded_qk) > physical.limits.maxComputeSharedMemorySize) break;
    if (physical.is_software() || heads.is_invariant) {
      if (tile.rows > Traits::kOnlyTileRows) break;
      kernel.model.tiles.clear();
      kernel.specializations.clear();
    }
    kernel.model.tiles.push_back({tile.rows, slowdown * width * tile.per_key, slowdown * tile.per_task});
    kernel.specializations.push_back({.input_type = static_cast<int32_t>(heads.kv_dtype),
                                      .rows = tile.rows,
                                      .padded_dim = padded,
                                      .qk_dim = padded_qk});
  }
  return kernel;
}

Shader cooperative_shader(const MatrixShape& shape, DType dtype) {
  if (dtype == DType::float16)
    return shape.has_one_rounding ? shaders::attend_float16_one_rounding : shaders::attend_float16;
  return shape.has_one_rounding ? shaders::attend_bfloat16_one_rounding : shaders::attend_bfloat16;
}

std::optional<Kernel> cooperative_kernel(const PhysicalDevice& physical, const Heads& heads) {
  using Traits = CooperativeTraits;
  const MatrixShape& shape = *physical.matrices;
  const bool takes_queries =
      heads.dtype == DType::float16 || (heads.dtype == DType::bfloat16 && shape.has_bfloat16);
  const bool takes_pages = heads.kv_dtype == heads.dtype || heads.kv_dtype == DType::float8_e4m3fn;
  if (!takes_queries || !takes_pages || widest_dim(heads) > Traits::kMaxDim) return std::nullopt;

  const int32_t padded = round_up(widest_dim(heads), Traits::kDimStep);
  const int32_t n = padded > Traits::kMaxDimForWideMatrices ? shape.min_n : shape.n;
  Specialization constants{.threads = Traits::kSubgroups * shape.lanes,
                           .input_type = static_cast<int32_t>(heads.kv_dtype),
                           .rows = Traits::kSubgroups * shape.m,
                           .padded_dim = padded,
                           .qk_dim = heads.qk_dim,
                           .v_dim = heads.v_dim,
                           .step_keys = 4 * n,
                           .m = shape.m,
                           .n = n,
                           .k = shape.k,
                           .is_software = physical.is_software() ? 1 : 0,
                           .is_invariant = heads.is_invariant ? 1 : 0};
  // A software driver does as AMD does, so that the tests reach that code.
  if ((shape.lanes == 64 || physical.is_software()) && padded > Traits::kMaxDimForHeldQueries) {
    constants.parked_dim = padded - Traits::kHeldDim;
  }
  const auto fits = [&] {
    return Traits::shared_bytes(constants) <= physical.limits.maxComputeSharedMemorySize;
  };
  if (padded * size_of(heads.kv_dtype) > Traits::kMaxKeyBytesForLongStep ||
      2 * constants.step_keys > constants.threads || !fits()) {
    constants.step_keys = 2 * n;
  }
  if (!fits()) return std::nullopt;

  Kernel kernel = kernel_without_tiles<Traits>(physical, cooperative_shader(shape, heads.dtype),
                                               constants.step_keys, physical.traits().cooperative_pass_keys);
  const double slowdown = physical.traits().slowdown;
  const double width = Traits::kSoftmaxShare + (1 - Traits::kSoftmaxShare) * padded / kMeasuredDim;
  for (const TileClass& tile : Traits::kTiles) {
    kernel.model.tiles.push_back(
        {tile.rows * shape.m, slowdown * width * tile.per_key, slowdown * tile.per_task});
    kernel.specializations.push_back(constants);
  }
  return kernel;
}

}  // namespace

std::vector<std::string> families_of(const PhysicalDevice& physical) {
  std::vector<std::string> families;
  if (physical.matrices) families.emplace_back(CooperativeTraits::kName);
  families.emplace_back(PortableTraits::kName);
  return families;
}

Specialization Kernel::specialize(size_t tile_class, const AttendArguments& arguments) const {
  const CacheView& cache = arguments.cache;
  const auto width_in = [&](const PagesView& view, int32_t dim) {
    // Where quads are not adjacent, the extra 4 keeps a load from taking more than one.
    return vector_width_of(view.data, cache.dtype, view.page_stride, view.slot_stride, view.head_stride, dim,
                           view.quad_stride == 4 ? 0 : view.quad_stride | 4);
  };
  const int32_t width = std::min(width_in(cache.k, cache.qk_dim), width_in(cache.v, cache.v_dim));
  Specialization constants = specializations[tile_class];
  if (family == PortableTraits::kName) {
    constants.vector_width = std::min(width, 4);
  } else {
    const RowsView& q = arguments.q;
    constants.vector_width =
        std::min(width, vector_width_of(q.data, q.dtype, q.batch_stride, q.row_stride, q.head_stride));
    constants.has_cap_or_mask =
        arguments.softcap != 0 || arguments.mask.data != nullptr || arguments.alibi_slopes != nullptr ? 1 : 0;
  }
  return constants;
}

Kernel choose_kernel(const PhysicalDevice& physical, const Heads& heads) {
  const std::string family =
      forced_or_first("CASCADEKV_VULKAN_KERNELS", physical.name, families_of(physical));
  std::optional<Kernel> kernel =
      family == CooperativeTraits::kName ? cooperative_kernel(physical, heads) : std::nullopt;
  if (!kernel) kernel = portable_kernel(physical, heads);
  kernel->model.invariant_request_rows = kernel->model.invariant_tile_rows = kernel->model.widest_tile();
  return std::move(*kernel);
}

}  // namespace cascadekv::vulkan
