// The whole public API.
#pragma once

#include "cascadekv/allocator.h"
#include "cascadekv/array.h"
#include "cascadekv/attention.h"
#include "cascadekv/cache.h"
#include "cascadekv/description.h"
#include "cascadekv/device.h"
#include "cascadekv/errors.h"
#include "cascadekv/kv.h"
#include "cascadekv/merge.h"
#include "cascadekv/tensor.h"
#include "cascadekv/tree.h"
