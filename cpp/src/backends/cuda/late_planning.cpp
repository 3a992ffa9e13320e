#include "backends/cuda/late_planning.h"

#include <algorithm>

namespace cascadekv::cuda {
namespace {

size_t entry_bytes(const IndexView& view) { return view.is_64_bit ? sizeof(int64_t) : sizeof(int32_t); }

struct HostStep {
  LatePlanner plan;
  BlockTableView table;
  Offsets offsets;
  std::byte* image;  // Of the block.

  static void run(void* erased) {
    const std::unique_ptr<HostStep> step(static_cast<HostStep*>(erased));
    const Schedule schedule = step->plan(step->table);
    const ScheduleSections sections(schedule, step->offsets);
    for (const auto& [offset, bytes] : sections.list()) std::ranges::copy(bytes, step->image + offset);
  }
};

}  // namespace

void plan_on_stream(const BlockTableView& table, const LatePlanner& plan, const Offsets& offsets,
                    std::byte* block, Uploader& uploader, cudaStream_t stream) {
  // The pinned memory holds the block's image, the lengths and the page ids.
  const size_t length_bytes = table.requests * entry_bytes(table.lengths);
  const size_t row_bytes = table.columns * entry_bytes(table.pages);
  const size_t pages_offset = Offsets::after(offsets.end, length_bytes);

  uploader.lend(pages_offset + table.requests * row_bytes, stream, [&](std::byte* pinned) {
    if (length_bytes > 0) {
      check(
          cudaMemcpyAsync(pinned + offsets.end, table.lengths.data, length_bytes, cudaMemcpyDefault, stream),
          "fetch the lengths");
    }
    if (table.requests * row_bytes > 0) {
      check(cudaMemcpy2DAsync(pinned + pages_offset, row_bytes, table.pages.data,
                              table.row_stride * entry_bytes(table.pages), row_bytes, table.requests,
                              cudaMemcpyDefault, stream),
            "fetch the block table");
    }
    auto step = std::make_unique<HostStep>(HostStep{plan, table, offsets, pinned});
    step->table.lengths.data = pinned + offsets.end;
    step->table.pages.data = pinned + pages_offset;
    step->table.row_stride = table.columns;
    check(cudaLaunchHostFunc(stream, HostStep::run, step.get()), "queue the planner");
    std::ignore = step.release();
    // The schedule's size is not known yet, so all of its room is copied.
    check(cudaMemcpyAsync(block, pinned, offsets.end, cudaMemcpyHostToDevice, stream), "upload a plan");
  });
}

}  // namespace cascadekv::cuda
