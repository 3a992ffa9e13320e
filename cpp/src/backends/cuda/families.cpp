#include "backends/cuda/families.h"

#include <string>
#include <utility>

#include "backends/cuda/alignment.h"
#include "backends/cuda/ampere/traits.h"
#include "backends/cuda/costs.h"
#include "backends/cuda/hopper/traits.h"
#include "backends/cuda/kernels/general_traits.h"
#include "contract/forced_family.h"
#include "contract/text.h"

namespace cascadekv::cuda {
namespace {

#ifdef CASCADEKV_WITH_HOPPER
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

using Launcher = std::string_view (*)(const Run&, const Queue&);

template <DType kDType, size_t... kShapes>
constexpr std::array<Launcher, sizeof...(kShapes)> hopper_launchers(
    std::index_sequence<kShapes...> /*shapes*/) {
  using hopper::kTileShapes;
  return {hopper::attend<kDType, kTileShapes[kShapes].qk_dim, kTileShapes[kShapes].v_dim>...};
}

template <DType kDType, size_t... kShapes>
constexpr std::array<Launcher, sizeof...(kShapes)> ampere_launchers(
    std::index_sequence<kShapes...> /*shapes*/) {
  using ampere::kTileShapes;
  return {ampere::attend<kDType, kTileShapes[kShapes].qk_dim, kTileShapes[kShapes].v_dim>...};
}

/// Too wide for one warp to hold the output.
bool is_wide(int qk_dim, int v_dim) {
  return shape_index(ampere::kTileShapes, qk_dim, v_dim) == ampere::kTileShapes.size();
}

/// Only a run's arrays tell for sure, but models with such heads all keep V inside K.
bool looks_latent(const Heads& heads) {
  return is_wide(heads.qk_dim, heads.v_dim) && heads.qk_dim > heads.v_dim;
}

template <DType kDType>
Launcher launcher_for(Family family, const CacheView& cache) {
  if constexpr (kHasHopperKernels) {
    static constexpr auto kHopper =
        hopper_launchers<kDType>(std::make_index_sequence<hopper::kTileShapes.size()>());
    if (family == Family::hopper) {
      return kHopper[hopper::shape_index_for(cache.qk_dim, cache.v_dim, cache.dtype)];
    }
  }
  static constexpr auto kAmpere =
      ampere_launchers<kDType>(std::make_index_sequence<ampere::kTileShapes.size()>());
  if (is_wide(cache.qk_dim, cache.v_dim)) return ampere::attend_wide;
  return kAmpere[shape_index(ampere::kTileShapes, cache.qk_dim, cache.v_dim)];
}

/// Tiles are filled 16 bytes at a time.
int elements_in_chunk(DType dtype) { return 16 / size_of(dtype); }

/// No tile of the family has more.
int tile_rows(Family family) {
  switch (family) {
    case Family::hopper: return hopper::kTileRows;
    case Family::ampere: return ampere::kTileShapes[0].rows;
    default: return general::kTileRows;
  }
}

/// As far as shared memory allows.
int blocks_per_multiprocessor(const Card& card, int shared_bytes) {
  constexpr int kReservedBytes = 1024;  // By CUDA, for each block.
  return static_cast<int>(card.shared_per_multiprocessor / (shared_bytes + kReservedBytes));
}

bool has_tile_shape(const Card& card, const Heads& heads) {
  if (!is_wide(heads.qk_dim, heads.v_dim)) return true;
  return heads.kv_dtype == heads.dtype && blocks_per_multiprocessor(card, ampere::kWideSharedBytes) > 0;
}

/// `work` is the cost of a key, relative to that at dim 128.
TileClass tile_class(int rows, costs::TileCost cost, double work) {
  return {rows, cost.per_key * work, cost.per_task};
}

double work_of(int qk_dim, int v_dim) { return (qk_dim + v_dim) / 256.0; }

void describe_hopper(MachineModel& model, const Card& card, const Heads& heads) {
  using namespace costs;
  const hopper::TileShape& shape =
      hopper::kTileShapes[hopper::shape_index_for(heads.qk_dim, heads.v_dim, heads.kv_dtype)];
  if (shape.is_wide()) {
    model.tiles = {
        tile_class(hopper::kThinRows, looks_latent(heads) ? kHopperWideHeadsThin : kHopperWideValuesThin, 1),
        tile_class(shape.rows(), looks_latent(heads) ? kHopperWideHeads : kHopperWideValues, 1)};
  } else {
    const double work = std::max(kHopperDim64Ratio, work_of(shape.qk_dim, shape.v_dim));
    const bool is_float8 = heads.kv_dtype == DType::float8_e4m3fn;
    model.tiles = {tile_class(hopper::kThinRows, is_float8 ? kHopperFloat8Thin : kHopperThin, work),
                   tile_class(hopper::kConsumerRows, is_float8 ? kHopperFloat8Narrow : kHopperNarrow, work),
                   tile_class(shape.rows(), is_float8 ? kHopperFloat8Wide : kHopperWide, work)};
    model.short_item_rows = hopper::kPackedRows;
    model.short_item_keys = hopper::kMaxPackedKeys;
  }
  model.workers = card.multiprocessors;
  model.key_step = shape.keys;
  model.key_alignment = hopper::kSubtileKeys;
  model.small_merge_rows = static_cast<int32_t>(floats_in_small_merge(card) / heads.q_heads / heads.v_dim);
  model.small_merge_start = kSmallMergeStart;
  model.interleaves = true;
}

void describe_ampere(MachineModel& model, const Card& card, const Heads& heads) {
  if (is_wide(heads.qk_dim, heads.v_dim)) {
    model.tiles = {tile_class(kMmaRows, costs::kAmpereWideHeadsNarrow, 1),
                   tile_class(ampere::kNarrowRows, costs::kAmpereWideHeads, 1)};
    model.workers = card.multiprocessors;
    model.key_step = ampere::kWideKeys;
    return;
  }
  const ampere::TileShape& shape =
      ampere::kTileShapes[shape_index(ampere::kTileShapes, heads.qk_dim, heads.v_dim)];
  const double work = work_of(shape.qk_dim, shape.v_dim);
  model.tiles = {tile_class(kMmaRows, costs::kAmpereThin, work),
                 tile_class(ampere::kNarrowRows, costs::kAmpereNarrow, work)};
  model.partial_bytes_per_ns = costs::kAmperePartialBandwidthRatio * card.bytes_per_ns;
  if (shape.rows > ampere::kNarrowRows)
    model.tiles.push_back(tile_class(shape.rows, costs::kAmpereWide, work));
  model.workers = card.multiprocessors * std::clamp(blocks_per_multiprocessor(card, shape.shared_bytes()), 1,
                                                    ampere::kBlocksPerMultiprocessor);
  model.key_step = shape.keys;
}

void describe_general(MachineModel& model, const Card& card, const Heads& heads) {
  const double work = work_of(round_up(heads.qk_dim, general::kChunkChannels),
                              round_up(heads.v_dim, general::kChunkChannels));
  model.tiles = {tile_class(general::kWarps, costs::kGeneralNarrow, work),  // One row in each warp.
                 tile_class(general::kTileRows, costs::kGeneralWide, work)};
  model.workers = card.multiprocessors * general::kBlocksPerMultiprocessor;
  model.key_step = general::kKeysPerStep;
}

/// Empty if the tensor-core kernels can load these arrays in place.
std::string_view fallback_cause(const AttendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const int chunk = elements_in_chunk(cache.dtype);
  if (!cache.has_contiguous_channels()) return "the layout is packed4";
  if (!is_aligned(arguments.q, 8)) return "q is not aligned to 16 bytes";
  if (!is_aligned(cache.k, cache.dtype, chunk)) return "k is not aligned to 16 bytes";
  if (!is_aligned(cache.v, cache.dtype, chunk)) return "v is not aligned to 16 bytes";
  const RowsView& out = arguments.result.out;
  if (out.dtype == DType::float32 && !is_aligned(out, 2)) return "out is not aligned to two elements";
  if (out.dtype != DType::float32 && !is_aligned(out, 8)) return "out is not aligned to 16 bytes";
  return {};
}

std::string_view fallback_cause(const BackwardArguments& arguments) {
  if (!is_aligned(arguments.q, 8)) return "q is not aligned to 16 bytes";
  if (!is_aligned(arguments.k, 8)) return "k is not aligned to 16 bytes";
  if (!is_aligned(arguments.v, 8)) return "v is not aligned to 16 bytes";
  if (arguments.grad_state.out.dtype != arguments.heads.dtype) return "grad_out has another dtype than q";
  if (!is_aligned(arguments.grad_state.out, 8)) return "grad_out is not aligned to 16 bytes";
  for (const RowsView* gradient : {&arguments.grad_q, &arguments.grad_k, &arguments.grad_v}) {
    if (!is_aligned(*gradient, 2)) return "a gradient is not aligned to two elements";
  }
  return {};
}

Family best_allowed(const Card& card) {
  return forced_or_first("CASCADEKV_CUDA_KERNELS", card.name, families_of(card),
                         [](Family option) { return name_of(option); });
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
  if (kHasHopperKernels && card.major == 9) return {Family::hopper, Family::ampere, Family::general};
  return {Family::ampere, Family::general};
}

Family choose_family(const Card& card, const Heads& heads) {
  const Family family = best_allowed(card);
  const bool has_tensor_core_dtypes =
      heads.dtype != DType::float32 &&
      (heads.kv_dtype == heads.dtype || heads.kv_dtype == DType::float8_e4m3fn);
  const int chunk = elements_in_chunk(heads.kv_dtype);
  const bool has_whole_chunks = heads.qk_dim % chunk == 0 && heads.v_dim % chunk == 0;
  return has_tensor_core_dtypes && has_whole_chunks && has_tile_shape(card, heads) ? family : Family::general;
}

MachineModel machine_model(Family family, const Card& card, const Heads& heads) {
  MachineModel model;
  model.bytes_per_ns = card.bytes_per_ns;
  // The planner counts the bytes of V too.
  if (looks_latent(heads))
    model.bytes_per_ns *= static_cast<double>(heads.qk_dim + heads.v_dim) / heads.qk_dim;
  model.partial_bytes_per_ns = costs::kPartialBandwidthRatio * card.bytes_per_ns;
  model.reread_cost = costs::kRereadCost;
  model.merge_start = costs::kMergeStart;
  model.unevenness = costs::kUnevenness;
  model.top_speedup = costs::kTopSpeedup;
  model.token_page_slowdown = costs::kGatherSlowdown;
  if (family == Family::general) {
    describe_general(model, card, heads);
  } else if (family == Family::hopper) {
    describe_hopper(model, card, heads);
  } else {
    describe_ampere(model, card, heads);
  }
  // Every family has one loop for tiles of any width, and rescales each row by its own logits alone.
  model.invariant_request_rows = model.invariant_tile_rows = model.widest_tile();
  return model;
}

std::string_view variant_name(DType dtype, int qk_dim, int v_dim, std::string_view form) {
  return *new std::string(text(name_of(dtype), '/', qk_dim, 'x', v_dim, '/', form));
}

KernelChoice attend(Family family, const Run& run, const Queue& queue) {
  const AttendArguments& arguments = run.arguments;
  const std::string_view cause = family == Family::general ? "" : fallback_cause(arguments);
  if (family == Family::general || !cause.empty()) {
    return {Family::general, general::attend(run, tile_rows(family), queue), cause};
  }
  const Launcher launcher = arguments.q.dtype == DType::float16
                                ? launcher_for<DType::float16>(family, arguments.cache)
                                : launcher_for<DType::bfloat16>(family, arguments.cache);
  return {family, launcher(run, queue), {}};
}

BackwardChoice choose_backward(const Card& card, const BackwardArguments& arguments) {
  const Heads& heads = arguments.heads;
  const Family family = best_allowed(card);
  if (family == Family::general || heads.dtype == DType::float32 || (heads.qk_dim | heads.v_dim) % 8 != 0)
    return {};
  const auto& shapes = family == Family::hopper ? hopper::kBackwardShapes : ampere::kBackwardShapes;
  const auto* shape =
      std::ranges::lower_bound(shapes, std::max(heads.qk_dim, heads.v_dim), {}, &BackwardShape::dim);
  if (shape == shapes.end()) return {};
  if (family == Family::ampere && blocks_per_multiprocessor(card, ampere::backward_shared_bytes(*shape)) == 0)
    return {};
  if (const std::string_view cause = fallback_cause(arguments); !cause.empty())
    return {.fallback_cause = cause};
  const bool adds_grad_q = family == Family::hopper && hopper::can_add_grad_q(*shape) &&
                           !arguments.is_deterministic && is_aligned(arguments.grad_q, 8);
  return {family, static_cast<size_t>(shape - shapes.begin()), *shape, adds_grad_q};
}

void backward(const BackwardChoice& choice, const BackwardRun& run, const Queue& queue) {
  prepare_backward(run, queue);
  if (run.token_count == 0) return;
  if constexpr (kHasHopperKernels) {
    if (choice.family == Family::hopper) hopper::backward(run, choice.shape_index, queue);
  }
  if (choice.family == Family::ampere) ampere::backward(run, choice.shape_index, queue);
  if (choice.family == Family::general) general::backward(run, queue);
  finish_backward(run, choice.shape, queue);
}

}  // namespace cascadekv::cuda
