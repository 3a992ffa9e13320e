// The one place that knows which back ends exist.
#pragma once

#include "contract/backend.h"

namespace cascadekv {

/// Opens the device on first use. Throws DeviceError, with the reason, if it is not usable.
Backend& backend_for(Device device);

/// Replaces Device::kCurrent by an index.
Device resolve(Device device);

}  // namespace cascadekv
