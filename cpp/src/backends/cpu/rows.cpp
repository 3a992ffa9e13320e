#include "backends/cpu/rows.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/elements.h"
#include "backends/cpu/memory.h"
#include "contract/softmax.h"

namespace cascadekv::cpu {
namespace {

constexpr size_t kFloatsPerLine = kCacheLine / sizeof(float);

struct alignas(kCacheLine) Line {
  float values[kFloatsPerLine];
};

thread_local std::vector<Line> scratch;

/// Divides a row's values by the softmax denominator, in which `sink` is one more logit, and returns the LSE.
float store_normalized(const Kernels& kernels, void* target, DType dtype, int32_t dim, WeightedSum sum,
                       float sink) {
  double factor = 0;
  float lse = sink;
  if (sum.total != 0) {
    // Both terms are relative to the larger of the shift and the sink, so neither can overflow.
    const bool sink_leads = sink > sum.shift;
    const float ratio = sink == -kInfinity ? 0 : std::exp(-std::abs(sink - sum.shift));
    const float keys_weight = sink_leads ? ratio : 1;
    const float denominator = sum.total * keys_weight + (sink_leads ? 1 : ratio);
    factor = sum.scale * (keys_weight / denominator);
    lse = (sink_leads ? sink : sum.shift) + std::log(denominator);
  }
  if (factor == 0 || std::isnormal(static_cast<float>(factor))) {
    kernels.narrow(target, dtype, sum.values, static_cast<float>(factor), dim);
  } else {  // An extreme v_scale can put the factor outside float32's range, although the results are inside.
    std::array<float, kMaxVDim> scaled;
    for (int32_t channel = 0; channel < dim; ++channel)
      scaled[channel] = static_cast<float>(sum.values[channel] * factor);
    kernels.narrow(target, dtype, scaled.data(), 1, dim);
  }
  return lse;
}

}  // namespace

LogitScale logit_scale(const AttendArguments& arguments, int32_t kv_head, float load_divisor) {
  constexpr double kMaxEarly = 0x1p20;
  const double scale = double{arguments.scale} * arguments.cache.k_scale[kv_head] * load_divisor;
  if (std::abs(scale) > kMaxEarly) return {kMaxEarly, static_cast<float>(scale / kMaxEarly)};
  return {static_cast<float>(scale), 1};
}

void locate_keys(const Run& run, const WorkItem& item, KeyBlock block, int64_t* k_offsets,
                 int64_t* v_offsets) {
  const CacheView& cache = run.arguments.cache;
  const int32_t page_size = run.schedule.page_size;
  const int32_t* page = run.schedule.pages + item.first_page + block.first / page_size;
  int32_t slot = block.first % page_size;
  for (int32_t key = 0; key < block.count; ++key) {
    k_offsets[key] = cache.k.offset(*page, slot, 0);
    v_offsets[key] = cache.v.offset(*page, slot, 0);
    if (++slot == page_size) {
      slot = 0;
      ++page;
    }
  }
}

void apply_masks(const AttendArguments& arguments, const Row& row, KeyBlock block, float* logits,
                 int32_t stride) {
  const auto clamped = [&](int64_t key) { return std::clamp<int64_t>(key - block.first, 0, block.count); };
  const int64_t begin = clamped(row.query.visible_begin);
  const int64_t end = clamped(row.query.visible_end);
  for (int64_t key = 0; key < begin; ++key) logits[key * stride] = -kInfinity;
  for (int64_t key = end; key < block.count; ++key) logits[key * stride] = -kInfinity;
  if (arguments.alibi_slopes != nullptr) {
    const float slope = arguments.alibi_slopes[row.head];
    const int32_t first_distance = block.first - row.query.position;
    for (auto key = static_cast<int32_t>(begin); key < end; ++key) {
      logits[int64_t{key} * stride] += slope * static_cast<float>(first_distance + key);
    }
  }

  const RowsView& mask = arguments.mask;
  if (mask.data == nullptr) return;
  const int64_t mask_begin = row.query.request_end - arguments.mask_columns;
  const int64_t first_column = mask.offset(row.query.row, row.head) + block.first - mask_begin;
  for (int64_t key = std::max(begin, clamped(mask_begin)); key < end; ++key) {
    float& logit = logits[key * stride];
    if (mask.dtype != DType::boolean) {
      logit = add_bias(logit, load_float(mask.data, mask.dtype, first_column + key));
    } else if (static_cast<const std::uint8_t*>(mask.data)[first_column + key] == 0) {
      logit = -kInfinity;
    }
  }
}

void write_result(const Kernels& kernels, const Destination& result, int32_t row, int32_t head, int32_t dim,
                  WeightedSum sum) {
  const RowsView& sinks = result.sinks;
  // A sink is a state with that LSE and a value of 0, so either infinity means that there is none.
  const float sink =
      sinks.data == nullptr ? -kInfinity : incoming_lse(load_float(sinks.data, sinks.dtype, head), 1);
  const float lse =
      store_normalized(kernels, row_address(result.out, row, head), result.out.dtype, dim, sum, sink);
  if (result.lse.data != nullptr) lse_at(result.lse, row, head) = lse * (kLog2E * result.lse_from_log2);
}

std::span<const char> destination_of(const Run& run, const WorkItem& item, const Row& row) {
  const size_t dim = run.partials.dim;
  if (row.query.first_slot == TileQuery::kFinal) {
    const RowsView& out = run.arguments.result.out;
    return {row_address(out, row.query.row, row.head), dim * size_of(out.dtype)};
  }
  const float* state =
      run.partials.out + run.partials.index(row.query.first_slot + item.split, row.head) * dim;
  return {reinterpret_cast<const char*>(state), dim * sizeof(float)};
}

void finish_row(const Kernels& kernels, const Run& run, const WorkItem& item, const Row& row,
                WeightedSum sum) {
  if (run.passes != nullptr) sum = run.passes->add(row.query.row, row.head, sum);
  if (!run.is_last_pass) return;
  const Partials& partials = run.partials;
  sum.scale *= run.arguments.cache.v_scale[row.kv_head];
  if (row.query.first_slot == TileQuery::kFinal) {
    write_result(kernels, run.arguments.result, row.query.row, row.head, partials.dim, sum);
    return;
  }
  const int64_t index = partials.index(row.query.first_slot + item.split, row.head);
  partials.lse[index] = store_normalized(kernels, partials.out + index * partials.dim, DType::float32,
                                         partials.dim, sum, -kInfinity);
}

float* thread_scratch(size_t floats) {
  scratch.resize(std::max(scratch.size(), ceil_div(floats, kFloatsPerLine)));
  return reinterpret_cast<float*>(scratch.data());
}

}  // namespace cascadekv::cpu
