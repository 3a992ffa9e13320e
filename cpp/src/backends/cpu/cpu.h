// The CPU back end, as the registry sees it.
#pragma once

#include "contract/backend.h"

namespace cascadekv::cpu {

Backend& open();

void set_thread_count(int count);
int thread_count();

}  // namespace cascadekv::cpu
