// The one place that knows which back ends exist.
#pragma once

#include "contract/backend.h"

namespace cascadekv {

/// Opens the device on first use. Throws DeviceError, with the reason, if it is not usable.
Backend& backend_for(Device device);

/// Throws ValueError, once, if queued work has met a bad slot or a bad table. It does not wait.
void report_earlier_errors(std::string_view call, Backend& backend);

/// Replaces Device::kCurrent by an index.
Device resolve(Device device);

}  // namespace cascadekv
