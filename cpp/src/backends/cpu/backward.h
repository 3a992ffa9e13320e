#pragma once

#include "backends/cpu/kernels.h"
#include "contract/backend.h"

namespace cascadekv::cpu {

std::unique_ptr<BackwardExecutor> make_backward(const Kernels& kernels, std::span<const TreeToken> tokens);

}  // namespace cascadekv::cpu
