#include "backends/cuda/families.h"

#include "backends/cuda/alignment.h"
#include "contract/forced_family.h"

namespace cascadekv::cuda {
namespace {

using Launcher = std::string_view (*)(const Run&, const Queue&);

template <DType kDType, int kDim>
Launcher launcher_for(Family family) {
  return family == Family::hopper ? hopper::attend<kDType, kDim> : ampere::attend<kDType, kDim>;
}

template <DType kDType>
Launcher launcher_for(Family family, int dim) {
  switch (padded_dim(dim)) {
    case 64: return launcher_for<kDType, 64>(family);
    case 128: return launcher_for<kDType, 128>(family);
    default: return launcher_for<kDType, 256>(family);
  }
}

/// Tiles are filled 16 bytes at a time.
int elements_in_chunk(DType dtype) { return 16 / size_of(dtype); }

int tile_rows(Family family) {
  switch (family) {
    case Family::hopper: return hopper::kTileRows;
    case Family::ampere: return ampere::kTileRows;
    default: return general::kTileRows;
  }
}

/// Empty if the tensor-core kernels can load these arrays in place.
std::string_view fallback_cause(const AttendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const int chunk = elements_in_chunk(cache.dtype);
  if (!cache.has_contiguous_channels()) return "the layout is packed4";
  if (!is_aligned(arguments.q, 8)) return "q is not aligned to 16 bytes";
  if (!is_aligned(cache.k, cache.dtype, chunk)) return "k is not aligned to 16 bytes";
  if (!is_aligned(cache.v, cache.dtype, chunk)) return "v is not aligned to 16 bytes";
  if (!is_aligned(arguments.result.out, 2)) return "out is not aligned to two elements";
  return {};
}

}  // namespace

std::string_view name_of(Family family) {
  switch (family) {
    case Family::hopper: return "hopper";
    case Family::ampere: return "ampere";
    default: return "general";
  }
}

std::vector<Family> families_of(const Card& card) {
  if (card.major == 9) return {Family::hopper, Family::ampere, Family::general};
  return {Family::ampere, Family::general};
}

Family choose_family(const Card& card, const Heads& heads) {
  const Family family = forced_or_first("CASCADEKV_CUDA_KERNELS", card.name, families_of(card),
                                        [](Family option) { return name_of(option); });
  const bool is_widened = heads.kv_dtype == DType::float8_e4m3fn;
  const bool suits_tensor_cores =
      heads.dtype != DType::float32 && (heads.kv_dtype == heads.dtype || is_widened) &&
      heads.qk_dim % elements_in_chunk(heads.kv_dtype) == 0 && heads.qk_dim <= kMaxTensorCoreDim;
  return suits_tensor_cores ? family : Family::general;
}

MachineModel machine_model(Family family, const Card& card, const Heads& heads) {
  MachineModel model;  // Measured on an H100.
  model.bytes_per_ns = card.bytes_per_ns;
  model.partial_bytes_per_ns = 0.6 * card.bytes_per_ns;
  model.reread_cost = 0.57;
  model.merge_start = 3000;
  model.unevenness = 0.15;
  model.top_speedup = 3;
  const int padded = padded_dim(heads.qk_dim);
  const double width = padded / 128.0;
  if (family == Family::hopper) {
    // At dim 64 the softmax, which does not shrink with the dim, sets the pace. With float8, widening does.
    const double work = padded == 64 ? 0.7 : width;
    const bool widens = heads.kv_dtype == DType::float8_e4m3fn;
    model.tiles = {{hopper::kThinRows, (widens ? 12 : 7) * work, 400},
                   {hopper::kGroupRows, (widens ? 13 : 10) * work, 400},
                   {hopper::kTileRows, (widens ? 16 : 13) * work, 3000}};
    model.workers = card.multiprocessors;
    model.key_step = hopper::keys_per_step(padded);
    model.key_alignment = hopper::kKeyAlignment;
    model.small_merge_rows = static_cast<int32_t>(floats_in_small_merge(card) / heads.q_heads / heads.qk_dim);
    model.small_merge_start = 800;
  } else if (family == Family::ampere) {
    const auto blocks =
        static_cast<int>(card.shared_per_multiprocessor / (ampere::shared_bytes(padded) + 1024));
    model.tiles = {{16, 28 * width, 2500}, {ampere::kTileRows, 32 * width, 3000}};
    model.workers = card.multiprocessors * std::clamp(blocks, 1, 4);
    model.key_step = ampere::keys_per_step(padded);
  } else {
    const double chunks = ceil_div(heads.qk_dim, 128);
    model.tiles = {{4, 90 * chunks, 3000}, {general::kTileRows, 150 * chunks, 4000}};
    model.workers = card.multiprocessors * 4;
    model.key_step = general::kKeysPerStep;
  }
  return model;
}

KernelChoice attend(Family family, const Run& run, const Queue& queue) {
  const AttendArguments& arguments = run.arguments;
  const std::string_view cause = family == Family::general ? "" : fallback_cause(arguments);
  if (family == Family::general || !cause.empty()) {
    return {Family::general, general::attend(run, tile_rows(family), queue), cause};
  }
  const Launcher launcher = arguments.q.dtype == DType::float16
                                ? launcher_for<DType::float16>(family, arguments.cache.qk_dim)
                                : launcher_for<DType::bfloat16>(family, arguments.cache.qk_dim);
  return {family, launcher(run, queue), {}};
}

}  // namespace cascadekv::cuda
