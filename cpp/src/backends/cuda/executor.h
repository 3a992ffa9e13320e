#pragma once

#include <memory>

#include "backends/cuda/plan_memory.h"
#include "contract/backend.h"

namespace cascadekv::cuda {

std::unique_ptr<Executor> make_executor(const Card& card, PlanMemory& memory, const Heads& heads);

}  // namespace cascadekv::cuda
