#pragma once

#include "backends/vulkan/gpu.h"
#include "contract/backend.h"

namespace cascadekv::vulkan {

std::unique_ptr<Executor> make_executor(Gpu& gpu, const Heads& heads);

}  // namespace cascadekv::vulkan
