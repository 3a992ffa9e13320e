#include "backends/cpu/costs.h"

#include <cmath>

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels.h"

namespace cascadekv::cpu {
namespace {

/// The part of a task's time that does not depend on its keys.
struct TaskOverhead {
  double fixed;
  double per_row_channel;  ///< Loading the queries and writing the results.
};

constexpr TaskOverhead kStreamingOverhead{300, 2};
constexpr TaskOverhead kWideOverhead{1500, 1.35};

/// Cores share memory channels, so bandwidth grows like the square root of their number. Two Zen 3 cores read
/// 25 to 32 bytes a nanosecond, and sixteen Xeon cores 60 to 150.
constexpr double kOneCoreBytesPerNs = 22;
constexpr double kPartialBytesPerNsPerCore = 6;
/// Some cores are smaller than others, or shared with another thread or virtual machine.
constexpr double kCoreUnevenness = 0.25;
constexpr int32_t kKeyStep = 32;
constexpr int32_t kPiecesPerWorker = 16;
/// The streaming kernel runs all heads together, and their sums must stay in the second-level cache.
constexpr int32_t kInvariantTileRows = 32;

TileClass tile_class(int32_t rows, const Heads& heads, int32_t channel_step, KernelRates rates,
                     TaskOverhead overhead) {
  const double steps = (ceil_div(heads.qk_dim, channel_step) + ceil_div(heads.v_dim, channel_step)) / 2.0;
  const double channels = (heads.qk_dim + heads.v_dim) / 2.0;
  return {.rows = rows,
          .per_key = (rates.logit_step * steps + rates.softmax) * rows + rates.key_step * steps,
          .per_task = overhead.fixed + overhead.per_row_channel * channels * rows,
          .spans_heads = rows <= kMaxStreamingRows};
}

}  // namespace

MachineModel machine_model(const Kernels& kernels, const Heads& heads) {
  MachineModel model;
  for (int32_t rows = 1; rows <= kMaxStreamingRows; ++rows) {
    model.tiles.push_back(tile_class(rows, heads, kernels.lanes, kStreamingRates, kStreamingOverhead));
  }
  const WideTraits wide = kernels.wide_traits(heads);
  for (int32_t rows = round_up(kMaxStreamingRows + 1, wide.row_step); rows <= kMaxTileRows;
       rows += wide.row_step) {
    model.tiles.push_back(tile_class(rows, heads, wide.channel_step, wide.rates, kWideOverhead));
  }
  model.workers = thread_count();
  model.key_step = kKeyStep;
  model.bytes_per_ns = kOneCoreBytesPerNs * std::sqrt(model.workers);
  model.partial_bytes_per_ns = kPartialBytesPerNsPerCore * model.workers;
  model.unevenness = model.workers > 1 ? kCoreUnevenness : 0;
  model.pieces_per_worker = kPiecesPerWorker;
  model.invariant_request_rows = kMaxStreamingRows;
  model.invariant_tile_rows = kInvariantTileRows;
  model.merge_start = kMinParallelTime / 2;  // Splitting a lone item also means waking the other threads.
  return model;
}

double serial_time(const Schedule& schedule, const MachineModel& model) {
  double time = 0;
  for (const WorkItem& item : schedule.items) {
    const TileClass& tile = model.tile_for(item.queries * schedule.slicing.width);
    time += tile.per_task + tile.per_key * (item.key_end - item.key_begin);
  }
  return time * schedule.slicing.count;
}

}  // namespace cascadekv::cpu
