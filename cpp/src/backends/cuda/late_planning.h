// Planning as a step of a stream, so that the host need not wait for a table that the device is yet to write.
#pragma once

#include "backends/cuda/schedule_block.h"
#include "contract/backend.h"

namespace cascadekv::cuda {

/// Queues a copy of the table to the host, `plan` on the driver's thread, and a copy of the schedule to
/// `block`.
void plan_on_stream(const BlockTableView& table, const LatePlanner& plan, const Offsets& offsets,
                    std::byte* block, Uploader& uploader, cudaStream_t stream);

}  // namespace cascadekv::cuda
