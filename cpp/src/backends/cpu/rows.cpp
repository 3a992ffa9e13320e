#include "backends/cpu/rows.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "backends/cpu/elements.h"
#include "contract/softmax.h"

namespace cascadekv::cpu {

namespace {

struct alignas(64) Line {
  float values[16];
};

thread_local std::vector<Line> lines;

}  // namespace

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

void edit_scores(const AttendArguments& arguments, const Row& row, KeyBlock block, float* scores,
                 int32_t stride) {
  const auto clamped = [&](int64_t key) { return std::clamp<int64_t>(key - block.first, 0, block.count); };
  const int64_t begin = clamped(row.query.visible_begin);
  const int64_t end = clamped(row.query.visible_end);
  for (int64_t key = 0; key < begin; ++key) scores[key * stride] = -kInfinity;
  for (int64_t key = end; key < block.count; ++key) scores[key * stride] = -kInfinity;

  const RowsView& mask = arguments.mask;
  if (mask.data == nullptr) return;
  const int64_t mask_begin = row.query.request_end - arguments.mask_columns;
  const int64_t first_column = mask.offset(row.query.row, row.head) + block.first - mask_begin;
  for (int64_t key = std::max(begin, clamped(mask_begin)); key < end; ++key) {
    float& score = scores[key * stride];
    if (mask.dtype != DType::boolean) {
      score = add_bias(score, load_float(mask.data, mask.dtype, first_column + key));
    } else if (static_cast<const std::uint8_t*>(mask.data)[first_column + key] == 0) {
      score = -kInfinity;
    }
  }
}

void write_result(const Kernels& kernels, const Destination& result, int32_t row, int32_t head, int32_t dim,
                  WeightedSum sum) {
  const RowsView& sinks = result.sinks;
  const float sink = sinks.data == nullptr ? -kInfinity : load_float(sinks.data, sinks.dtype, head) * kLog2E;
  const Normalizer normalizer = normalize(sum.shift, sum.total, sink);
  kernels.narrow(row_address(result.out, row, head), result.out.dtype, sum.values,
                 normalizer.factor * sum.scale, dim);
  if (result.lse.data != nullptr) lse_at(result.lse, row, head) = normalizer.lse * result.lse_from_log2;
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
  if (run.stages != nullptr) sum = run.stages->add(row.query.row, row.head, sum);
  if (!run.is_last_stage) return;
  const Partials& partials = run.partials;
  sum.scale *= run.arguments.cache.v_scale[row.kv_head];
  if (row.query.first_slot == TileQuery::kFinal) {
    write_result(kernels, run.arguments.result, row.query.row, row.head, partials.dim, sum);
    return;
  }
  const int64_t index = partials.index(row.query.first_slot + item.split, row.head);
  const Normalizer normalizer = normalize(sum.shift, sum.total);
  kernels.narrow(partials.out + index * partials.dim, DType::float32, sum.values,
                 normalizer.factor * sum.scale, partials.dim);
  partials.lse[index] = normalizer.lse;
}

float* thread_scratch(size_t floats) {
  lines.resize(std::max(lines.size(), ceil_div<size_t>(floats, 16)));
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace cascadekv::cpu
