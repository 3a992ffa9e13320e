// The CUDA back end, as the registry sees it. Nothing touches the driver before one of these is called.
#pragma once

#include "contract/backend.h"

namespace cascadekv::cuda {

/// Throws DeviceError, with the reason, rather than return 0.
int device_count();
int current_device();
Backend& open(int index);

}  // namespace cascadekv::cuda
