#include "backends/vulkan/families.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/arguments.h"
#include "contract/forced_family.h"

namespace cascadekv::vulkan {
namespace {

constexpr int32_t kMaxMatrixDim = 256;
constexpr int32_t kSubgroups = 4;
/// The legs of a task are added in float32, which loses up to a relative 2e-5 over this many.
constexpr int32_t kMostLegs = 512;

MachineModel model_without_tiles(const Card& card, int32_t groups_per_core, int32_t key_step) {
  return {.workers = card.cores * (card.is_software() ? 1 : groups_per_core),
          .key_step = key_step,
          .bytes_per_ns = card.bytes_per_ns(),
          .partial_bytes_per_ns = 0.6 * card.bytes_per_ns(),
          .merge_start = 4000};
}

/// How many times as long as a discrete GPU's one core of the card takes.
double slowness_of(const Card& card) {
  if (card.is_software()) return 100;
  return card.is_discrete() ? 1 : 3;
}

Kernel portable_kernel(const Card& card, const Heads& heads) {
  const auto padded = static_cast<int32_t>(std::bit_ceil<uint32_t>(std::max(heads.qk_dim, 64)));
  Kernel kernel{"portable",
                shaders::attend_portable,
                model_without_tiles(card, 4, kPortableThreads),
                {},
                padded > 256 ? 1024 : 2048};
  for (const int32_t rows : {4, 8, 16}) {
    if (card.is_software() && rows != 8) continue;  // Each pipeline takes it seconds to compile.
    const auto shared_bytes = static_cast<uint32_t>(rows * (4 * padded + 4 * kPortableThreads + 128) + 1024);
    if (rows > 4 && shared_bytes > card.limits.maxComputeSharedMemorySize) break;
    const double per_key = slowness_of(card) * (20 + 5.0 * rows) * heads.qk_dim / 128;
    kernel.model.tiles.push_back({rows, per_key, slowness_of(card) * 5000});
    kernel.variants.push_back(
        {.input_type = static_cast<int32_t>(heads.kv_dtype), .rows = rows, .padded_dim = padded});
  }
  return kernel;
}

/// As shaders/attend_matrices.glsl lays it out.
uint32_t shared_bytes(const Variant& variant) {
  const int32_t tiles = std::max(variant.rows, 2 * variant.step_keys) * (variant.padded_dim / 8 + 1);
  const int32_t scratch = variant.rows * (variant.n / 4 + 1);
  return 16 * (tiles + scratch + variant.threads);
}

/// Tensor cores may truncate their sums, so even a fast card carries them over in float32 now and then.
int32_t matrix_leg_keys(const Card& card) {
  if (card.is_software()) return 1024;
  return card.is_discrete() ? 32768 : 8192;
}

std::optional<Kernel> cooperative_kernel(const Card& card, const Heads& heads) {
  const Matrices& shape = *card.matrices;
  const bool has_operands =
      heads.dtype == DType::float16 || (heads.dtype == DType::bfloat16 && shape.has_bfloat16);
  const bool is_stageable = heads.kv_dtype == heads.dtype || heads.kv_dtype == DType::float8_e4m3fn;
  if (!has_operands || !is_stageable || heads.qk_dim > kMaxMatrixDim) return std::nullopt;

  const int32_t padded = round_up(heads.qk_dim, 32);
  // Wide heads leave few registers, and narrow matrices allow a short step.
  const int32_t n = padded > 128 ? shape.least_n : shape.n;
  Variant variant{.threads = kSubgroups * shape.lanes,
                  .input_type = static_cast<int32_t>(heads.kv_dtype),
                  .rows = kSubgroups * shape.m,
                  .padded_dim = padded,
                  .dim = heads.qk_dim,
                  .step_keys = 4 * n,
                  .m = shape.m,
                  .n = n,
                  .k = shape.k,
                  .is_software = card.is_software() ? 1 : 0};
  // A step must be enough bytes in flight to keep memory busy, and few enough to wait in registers.
  if (padded * size_of(heads.kv_dtype) > 128 || 2 * variant.step_keys > variant.threads ||
      shared_bytes(variant) > card.limits.maxComputeSharedMemorySize) {
    variant.step_keys = 2 * n;
  }
  if (shared_bytes(variant) > card.limits.maxComputeSharedMemorySize) return std::nullopt;

  Kernel kernel{"cooperative",
                heads.dtype == DType::float16 ? shaders::attend_float16 : shaders::attend_bfloat16,
                model_without_tiles(card, 2, variant.step_keys),
                {},
                matrix_leg_keys(card)};
  // Measured on an H100 at dim 128, by the subgroups that have rows. The softmax does not shrink with the
  // dim.
  const double slowness = slowness_of(card);
  const double width = 0.2 + 0.8 * padded / 128;
  for (const TileClass& busy : {TileClass{1, 25, 4000}, {2, 30, 4500}, {kSubgroups, 42, 5000}}) {
    kernel.model.tiles.push_back(
        {busy.rows * shape.m, slowness * width * busy.per_key, slowness * busy.per_task});
    kernel.variants.push_back(variant);
  }
  return kernel;
}

}  // namespace

std::vector<std::string> families_of(const Card& card) {
  if (card.matrices) return {"cooperative", "portable"};
  return {"portable"};
}

Variant Kernel::variant_for(size_t tile_class, const AttendArguments& arguments) const {
  const CacheView& cache = arguments.cache;
  const auto run_in = [&](const PagesView& view) {
    return run_of(view.data, cache.dtype, view.page_stride, view.slot_stride, view.head_stride, cache.qk_dim,
                  view.quad_stride == 4 ? 0 : view.quad_stride | 4);
  };
  Variant variant = variants[tile_class];
  variant.run = std::min(run_in(cache.k), run_in(cache.v));
  if (variant.m == 0) {
    variant.run = std::min(variant.run, 4);
  } else {
    const RowsView& q = arguments.q;
    variant.run = std::min(variant.run, run_of(q.data, q.dtype, q.batch_stride, q.row_stride, q.head_stride));
    variant.edits_scores = arguments.softcap != 0 || arguments.mask.data != nullptr ? 1 : 0;
  }
  return variant;
}

Kernel choose_kernel(const Card& card, const Heads& heads) {
  const std::string family = forced_or_first("CASCADEKV_VULKAN_KERNELS", card.name, families_of(card));
  std::optional<Kernel> kernel = family == "cooperative" ? cooperative_kernel(card, heads) : std::nullopt;
  if (!kernel) kernel = portable_kernel(card, heads);
  kernel->model.max_item_keys = kMostLegs * kernel->leg_keys;
  return std::move(*kernel);
}

}  // namespace cascadekv::vulkan
