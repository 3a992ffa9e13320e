// The process-wide pool that runs CPU work.
#pragma once

#include <cstdint>
#include <functional>

namespace cascadekv::cpu {

/// Calls body(index) for each index below `count`, handing indices out in order to whichever thread is free.
/// The caller takes part. Calls from several threads take turns. Rethrows the first exception of a body.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body);

}  // namespace cascadekv::cpu
