#pragma once

#include <memory>

#include "backends/cpu/kernels.h"
#include "contract/backend.h"

namespace cascadekv::cpu {

std::unique_ptr<Executor> make_executor(const Kernels& kernels, const Heads& heads);

}  // namespace cascadekv::cpu
