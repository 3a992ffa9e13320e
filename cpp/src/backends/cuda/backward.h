#pragma once

#include "backends/cuda/plan_memory.h"
#include "contract/backend.h"

namespace cascadekv::cuda {

std::unique_ptr<BackwardExecutor> make_backward(const Card& card, PlanMemory& memory,
                                                std::span<const TreeToken> tokens);

}  // namespace cascadekv::cuda
