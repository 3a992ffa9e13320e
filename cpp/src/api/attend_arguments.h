// The tensors and options that every form of attention takes.
#pragma once

#include "api/call.h"
#include "api/staging.h"
#include "cascadekv/attention.h"

namespace cascadekv {

struct HeadDims {
  int32_t qk;
  int32_t v;
};

HeadDims checked_dims(const Call& call, int64_t head_dim, std::optional<int64_t> v_head_dim);

Heads checked_heads(const Call& call, const HeadShape& shape, const PlanOptions& options);

/// `rows` is the shape of q before its heads: [rows] or [batch, rows]. The cache and its scales are left out.
void check_attend(Call& call, const Heads& heads, const Axes& rows, const Tensor& q, const Output& output,
                  const RunOptions& options);

AttendArguments attend_arguments(Staging& staging, const Tensor& q, const CacheView& cache,
                                 const Output& output, const RunOptions& options);

/// The part of check_attend for the scale, the soft cap and the sinks.
void check_logit_options(Call& call, const Heads& heads, const RunOptions& options);
float scale_of(std::optional<double> scale, int32_t qk_dim);

}  // namespace cascadekv
