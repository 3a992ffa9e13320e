// What the registry knows of the Vulkan back end.
#pragma once

#include "contract/backend.h"

namespace cascadekv::vulkan {

/// Opens the loader. Throws DeviceError if it finds no device.
int device_count();
/// Devices are numbered best first: usable ones before others, and real GPUs before software.
Backend& open(int index);

}  // namespace cascadekv::vulkan
