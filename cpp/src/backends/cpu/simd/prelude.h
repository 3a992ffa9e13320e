// Every header that the vector kernels use. Each instruction set's source file includes this before it
// switches the compiler's target, so that inline functions shared with other files are never built for that
// set.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/elements.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/rows.h"
#include "contract/softmax.h"
