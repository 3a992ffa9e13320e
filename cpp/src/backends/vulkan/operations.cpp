#include "backends/vulkan/operations.h"

#include <algorithm>

#include "backends/vulkan/tables.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

/// A thread owns a quad: four channels, of up to this many bytes together.
constexpr double kQuadBytes = 16;
constexpr int32_t kCopyChunkBytes = 16 << 10;

// A merge may split the sets of a row among several threads.
constexpr int32_t kMaxSplits = 32;
constexpr int32_t kInvariantSplits = 4;
constexpr int32_t kSetsInFlight = 4;  // For each thread, as kBatch in shaders/merge.comp.
constexpr int32_t kMaxSetsPerSplit = 1024;
constexpr int64_t kResidentGroupsPerCore = 12;
/// A workgroup that moves less takes as long as if it moved this much.
constexpr double kMinBytesPerGroup = 1024;

/// Cuts a job of equal workgroups that are bound by memory into dispatches of bounded size and time.
void add_memory_bound(const PhysicalDevice& physical, VkPipeline pipeline,
                      std::span<const std::byte> uniforms, int64_t groups, double bytes_per_group,
                      std::vector<Dispatch>& dispatches) {
  if (groups > UINT32_MAX)
    throw ValueError(text("the call needs ", groups, " workgroups, the limit is 2^32"));
  const double time = std::max(bytes_per_group, kMinBytesPerGroup) / physical.bytes_per_ns();
  const auto most = std::min<int64_t>(physical.limits.maxComputeWorkGroupCount[0],
                                      std::max<int64_t>(physical.cores, kMaxSubmissionTime / time));
  for (int64_t first = 0; first < groups; first += most) {
    const auto count = static_cast<uint32_t>(std::min(most, groups - first));
    dispatches.push_back(
        {pipeline, uniforms, {static_cast<uint32_t>(first)}, count, count * time, first > 0});
  }
}

int64_t quads_in(int32_t dim) { return ceil_div(dim, 4); }

/// Splits are added while all workgroups stay resident, since a short second wave would leave memory idle.
int32_t splits_for(const PhysicalDevice& physical, const MergeArguments& arguments) {
  if (arguments.is_invariant) return kInvariantSplits;
  const int64_t threads = quads_in(arguments.dim) * arguments.heads * arguments.rows;
  const int64_t resident = physical.cores * kResidentGroupsPerCore * kPortableThreads;
  const int64_t sets = arguments.typical_sets();
  int32_t splits = 1;
  while (splits < kMaxSplits && splits * kSetsInFlight < sets &&
         (2 * splits * threads <= resident || sets > splits * kMaxSetsPerSplit)) {
    splits *= 2;
  }
  return splits;
}

}  // namespace

void add_merge(Gpu& gpu, const MergeArguments& arguments, MergeUniforms& uniforms,
               std::vector<Dispatch>& dispatches) {
  const SetsView& values = arguments.values;
  const int32_t splits = splits_for(gpu.physical, arguments);
  const int64_t threads_per_split = kPortableThreads / splits;
  const int64_t groups_per_row = ceil_div(quads_in(arguments.dim) * arguments.heads, threads_per_split);
  uniforms = {.values = values,
              .lse = arguments.lse,
              .indptr = arguments.indptr,
              .live_rows = arguments.live_rows,
              .listed = arguments.listed,
              .result = arguments.result,
              .lse_to_natural = arguments.lse_to_log2 * kLn2,
              .heads = arguments.heads,
              .dim = arguments.dim,
              .sets = static_cast<int32_t>(arguments.sets),
              .splits = splits,
              .groups_per_row = static_cast<uint32_t>(groups_per_row)};
  const int32_t width = vector_width_of(values.data, values.dtype, values.row_stride, values.set_stride,
                                        values.head_stride, arguments.dim);
  const Specialization constants{.input_type = static_cast<int32_t>(values.dtype),
                                 .vector_width = std::min(width, 4)};
  add_memory_bound(gpu.physical, gpu.pipelines.get(shaders::merge, constants), bytes_of(uniforms),
                   groups_per_row * arguments.rows,
                   kQuadBytes * threads_per_split * (arguments.typical_sets() + 1), dispatches);
}

void merge(Gpu& gpu, const MergeArguments& arguments) {
  MergeUniforms uniforms{};
  std::vector<Dispatch> dispatches;
  add_merge(gpu, arguments, uniforms, dispatches);
  gpu.queue.dispatch(dispatches);
  gpu.wait_if_exposed({arguments.values.data, arguments.lse.data, arguments.indptr.data,
                       arguments.live_rows.data, arguments.result.out.data, arguments.result.lse.data,
                       arguments.result.sinks.data});
}

void merge_pair(Gpu& gpu, const MergePairArguments& arguments) {
  const auto groups_per_row = ceil_div<int64_t>(arguments.heads, kPortableThreads / quads_in(arguments.dim));
  const MergePairUniforms uniforms{.a = arguments.a,
                                   .b = arguments.b,
                                   .row_mask = arguments.row_mask,
                                   .result = arguments.result,
                                   .lse_to_natural = arguments.lse_to_log2 * kLn2,
                                   .heads = arguments.heads,
                                   .dim = arguments.dim,
                                   .groups_per_row = static_cast<uint32_t>(groups_per_row)};
  std::vector<Dispatch> dispatches;
  add_memory_bound(gpu.physical, gpu.pipelines.get(shaders::merge_pair, {}), bytes_of(uniforms),
                   groups_per_row * arguments.rows, 3 * kQuadBytes * kPortableThreads, dispatches);
  gpu.queue.dispatch(dispatches);
  gpu.wait_if_exposed({arguments.a.out.data, arguments.a.lse.data, arguments.b.out.data, arguments.b.lse.data,
                       arguments.row_mask, arguments.result.out.data, arguments.result.lse.data,
                       arguments.result.sinks.data});
}

void append(Gpu& gpu, const AppendArguments& arguments) {
  const CacheView& cache = arguments.cache;
  const auto groups_per_token =
      ceil_div<int64_t>(quads_in(std::max(cache.qk_dim, cache.v_dim)) * cache.kv_heads, kPortableThreads);
  const AppendUniforms uniforms{.k_pages = cache.k,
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
                                .qk_dim = cache.qk_dim,
                                .v_dim = cache.v_dim,
                                .cache_dtype = static_cast<int32_t>(cache.dtype),
                                .groups_per_token = static_cast<uint32_t>(groups_per_token)};
  const Specialization constants{.input_type = static_cast<int32_t>(arguments.k.dtype)};
  std::vector<Dispatch> dispatches;
  add_memory_bound(gpu.physical, gpu.pipelines.get(shaders::append, constants), bytes_of(uniforms),
                   groups_per_token * arguments.tokens, 4 * kQuadBytes * kPortableThreads, dispatches);
  gpu.queue.dispatch(dispatches);
  gpu.wait_if_exposed({cache.k.data, cache.v.data, cache.k_scale.each, cache.v_scale.each, arguments.k.data,
                       arguments.v.data, arguments.slots.data});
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
  add_memory_bound(gpu.physical, gpu.pipelines.get(shaders::copy_pages, {}), bytes_of(uniforms),
                   chunks_per_page * std::ssize(arguments.copies) * std::ssize(arguments.arrays),
                   2.0 * std::min<int64_t>(page_bytes, kCopyChunkBytes), dispatches);
  gpu.upload(memory.get(), tables.data(), tables.size());
  gpu.queue.dispatch(dispatches);
  for (const PageArrays& pages : arguments.arrays) gpu.wait_if_exposed({pages.source, pages.target});
}

}  // namespace cascadekv::vulkan
