// Every header that the vector kernels use. An instruction set's unit includes this before it switches
// the compiler's target, so that no inline function that others share is built for that set.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/elements.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/rows.h"
#include "contract/softmax.h"
