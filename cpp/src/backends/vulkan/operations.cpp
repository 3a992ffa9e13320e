#include "backends/vulkan/operations.h"

#include <algorithm>

#include "backends/vulkan/tables.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

constexpr int32_t kCopyChunkBytes = 16 << 10;
constexpr int32_t kMostWays = 32;
constexpr int32_t kInvariantWays = 4;
constexpr int32_t kSetsInFlight = 4;
constexpr int64_t kResidentGroupsPerCore = 12;
/// Of a workgroup that moves next to nothing.
constexpr double kLeastBytesPerGroup = 1024;

/// Cuts a job of equal workgroups that are bound by memory into dispatches of bounded size and time.
void add_streaming(const Card& card, VkPipeline pipeline, std::span<const std::byte> arguments,
                   int64_t groups, double bytes_per_group, std::vector<Dispatch>& dispatches) {
  if (groups > UINT32_MAX)
    throw ValueError(text("the call needs ", groups, " workgroups, the limit is 2^32"));
  const double time = std::max(bytes_per_group, kLeastBytesPerGroup) / card.bytes_per_ns();
  const auto most = std::min<int64_t>(card.limits.maxComputeWorkGroupCount[0],
                                      std::max<int64_t>(card.cores, kLongestSubmission / time));
  for (int64_t first = 0; first < groups; first += most) {
    const auto count = static_cast<uint32_t>(std::min(most, groups - first));
    dispatches.push_back(
        {pipeline, arguments, {static_cast<uint32_t>(first)}, count, count * time, first > 0});
  }
}

int64_t quads_in(int32_t dim) { return ceil_div(dim, 4); }

/// More ways only while all workgroups stay resident, since a short second wave would leave memory idle.
int32_t ways_for(const Card& card, const MergeArguments& arguments) {
  if (arguments.is_invariant) return kInvariantWays;
  const int64_t threads = quads_in(arguments.dim) * arguments.heads * arguments.rows;
  const int64_t resident = card.cores * kResidentGroupsPerCore * kPortableThreads;
  const int64_t sets = arguments.typical_sets();
  int32_t ways = 1;
  while (ways < kMostWays && ways * kSetsInFlight < sets &&
         (2 * ways * threads <= resident || sets > ways * 1024)) {
    ways *= 2;
  }
  return ways;
}

}  // namespace

void add_merge(Gpu& gpu, const MergeArguments& arguments, MergeBlock& block,
               std::vector<Dispatch>& dispatches) {
  const SetsView& values = arguments.values;
  const int32_t ways = ways_for(gpu.card, arguments);
  const int64_t across = kPortableThreads / ways;
  const int64_t groups_per_row = ceil_div(quads_in(arguments.dim) * arguments.heads, across);
  block = {.values = values,
           .lse = arguments.lse,
           .indptr = arguments.indptr,
           .live_rows = arguments.live_rows,
           .listed = arguments.listed,
           .result = arguments.result,
           .lse_to_log2 = arguments.lse_to_log2,
           .heads = arguments.heads,
           .dim = arguments.dim,
           .sets = static_cast<int32_t>(arguments.sets),
           .ways = ways,
           .groups_per_row = static_cast<uint32_t>(groups_per_row)};
  const int32_t run = run_of(values.data, values.dtype, values.row_stride, values.set_stride,
                             values.head_stride, arguments.dim);
  const Variant variant{.input_type = static_cast<int32_t>(values.dtype), .run = std::min(run, 4)};
  add_streaming(gpu.card, gpu.pipelines.get(shaders::merge, variant), bytes_of(block),
                groups_per_row * arguments.rows, 16.0 * across * (arguments.typical_sets() + 1), dispatches);
}

void merge(Gpu& gpu, const MergeArguments& arguments) {
  MergeBlock block{};
  std::vector<Dispatch> dispatches;
  add_merge(gpu, arguments, block, dispatches);
  gpu.queue.dispatch(dispatches);
}

void merge_pair(Gpu& gpu, const MergePairArguments& arguments) {
  const auto groups_per_row = ceil_div<int64_t>(arguments.heads, kPortableThreads / quads_in(arguments.dim));
  const MergePairBlock block{.a = arguments.a,
                             .b = arguments.b,
                             .row_mask = arguments.row_mask,
                             .result = arguments.result,
                             .lse_to_log2 = arguments.lse_to_log2,
                             .heads = arguments.heads,
                             .dim = arguments.dim,
                             .groups_per_row = static_cast<uint32_t>(groups_per_row)};
  std::vector<Dispatch> dispatches;
  add_streaming(gpu.card, gpu.pipelines.get(shaders::merge_pair, {}), bytes_of(block),
                groups_per_row * arguments.rows, 3 * 16.0 * kPortableThreads, dispatches);
  gpu.queue.dispatch(dispatches);
}

void append(Gpu& gpu, const AppendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const auto groups_per_token = ceil_div<int64_t>(quads_in(cache.qk_dim) * cache.kv_heads, kPortableThreads);
  const AppendBlock block{.k_pages = cache.k,
                          .v_pages = cache.v,
                          .k_scale = cache.k_scale,
                          .v_scale = cache.v_scale,
                          .k = arguments.k,
                          .v = arguments.v,
                          .slots = arguments.slots,
                          .bad_slot = gpu.bad_slot_address(),
                          .pages = cache.pages,
                          .page_size = static_cast<int32_t>(cache.page_size),
                          .kv_heads = cache.kv_heads,
                          .dim = cache.qk_dim,
                          .cache_dtype = static_cast<int32_t>(cache.dtype),
                          .groups_per_token = static_cast<uint32_t>(groups_per_token)};
  const Variant variant{.input_type = static_cast<int32_t>(arguments.k.dtype)};
  std::vector<Dispatch> dispatches;
  add_streaming(gpu.card, gpu.pipelines.get(shaders::append, variant), bytes_of(block),
                groups_per_token * arguments.tokens, 4 * 16.0 * kPortableThreads, dispatches);
  gpu.queue.dispatch(dispatches);
}

void copy_pages(Gpu& gpu, const PageCopyArguments& arguments) {
  Tables tables;
  const size_t arrays = tables.add(arguments.arrays);
  const size_t copies = tables.add(arguments.copies);
  const std::shared_ptr<void> memory = gpu.memory.allocate(tables.size());
  const int64_t page_bytes = std::ranges::max(arguments.arrays, {}, &PageArrays::page_bytes).page_bytes;
  const auto chunks_per_page = ceil_div<int64_t>(page_bytes, kCopyChunkBytes);
  const CopyPagesUniforms uniforms{.arrays = address_at<PageArrays>(memory, arrays),
                                   .copies = address_at<PageCopy>(memory, copies),
                                   .copy_count = static_cast<uint32_t>(arguments.copies.size()),
                                   .chunks_per_page = static_cast<uint32_t>(chunks_per_page),
                                   .chunk_bytes = kCopyChunkBytes};
  std::vector<Dispatch> dispatches;
  add_streaming(gpu.card, gpu.pipelines.get(shaders::copy_pages, {}), bytes_of(uniforms),
                chunks_per_page * std::ssize(arguments.copies) * std::ssize(arguments.arrays),
                2.0 * std::min<int64_t>(page_bytes, kCopyChunkBytes), dispatches);
  gpu.upload(memory.get(), tables.data(), tables.size());
  gpu.queue.dispatch(dispatches);
}

}  // namespace cascadekv::vulkan
