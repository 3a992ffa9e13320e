// Checks the tensors and options that every form of attention takes.
#pragma once

#include "api/call.h"
#include "cascadekv/attention.h"

namespace cascadekv {

Heads checked_heads(const Call& call, const HeadShape& shape, const PlanOptions& options);

/// `rows` is the shape of q before its heads: [rows] or [batch, rows]. `cache` has been checked.
AttendArguments attend_arguments(const Call& call, const Heads& heads, const Axes& rows, const Tensor& q,
                                 const CacheView& cache, const Output& output, const RunOptions& options);

}  // namespace cascadekv
