#include "api/attend_arguments.h"

#include <cmath>

#include "api/views.h"

namespace cascadekv {

HeadDims checked_dims(const Call& call, int64_t head_dim, std::optional<int64_t> v_head_dim) {
  const int32_t qk_dim = call.within("head_dim", head_dim, 1, kMaxQkDim);
  if (!v_head_dim && qk_dim > kMaxVDim) {
    call.fail("head_dim is ", qk_dim, ", which is too wide for V; expected a v_head_dim of 1 to ", kMaxVDim);
  }
  return {qk_dim, call.within("v_head_dim", v_head_dim.value_or(qk_dim), 1, kMaxVDim)};
}

Heads checked_heads(const Call& call, const HeadShape& shape, const PlanOptions& options) {
  const DType kv_dtype = options.kv_dtype.value_or(shape.dtype);
  if (!is_floating(shape.dtype) || (!is_floating(kv_dtype) && kv_dtype != DType::float8_e4m3fn)) {
    call.fail<TypeError>("dtype is ", name_of(shape.dtype), " and kv_dtype is ", name_of(kv_dtype),
                         ", expected float16, bfloat16 or float32, or for kv_dtype float8_e4m3fn");
  }
  if (shape.kv_heads < 1 || shape.q_heads < 1 || shape.q_heads > kMaxHeads) {
    call.fail("q_heads is ", shape.q_heads, " and kv_heads is ", shape.kv_heads, ", expected 1 to ",
              kMaxHeads);
  }
  if (shape.q_heads % shape.kv_heads != 0) {
    call.fail("q_heads is ", shape.q_heads, ", expected a multiple of kv_heads, ", shape.kv_heads);
  }
  const auto [qk_dim, v_dim] = checked_dims(call, shape.head_dim, shape.v_head_dim);
  return {static_cast<int32_t>(shape.q_heads),
          static_cast<int32_t>(shape.kv_heads),
          qk_dim,
          v_dim,
          shape.dtype,
          kv_dtype,
          options.batch_invariant};
}

void check_logit_options(Call& call, const Heads& heads, const RunOptions& options) {
  if (options.sinks) {
    call.floating({"sinks", *options.sinks});
    call.input({"sinks", *options.sinks}, {{"q_heads", heads.q_heads}});
  }
  if (options.scale && !std::isfinite(static_cast<float>(*options.scale))) {
    call.fail("scale is ", *options.scale, ", expected a finite float32");
  }
  if (options.softcap && (!std::isnormal(static_cast<float>(*options.softcap)) || *options.softcap < 0)) {
    call.fail("softcap is ", *options.softcap, ", expected a finite float32 above 0");
  }
}

float scale_of(std::optional<double> scale, int32_t qk_dim) {
  return static_cast<float>(scale.value_or(1 / std::sqrt(qk_dim)));
}

void check_attend(Call& call, const Heads& heads, const Axes& rows, const Tensor& q, const Output& output,
                  const RunOptions& options) {
  const Axes row_heads = rows.then({{"q_heads", heads.q_heads}});
  call.dtype({"q", q}, {heads.dtype});
  call.input({"q", q}, row_heads.then({{"dim", heads.qk_dim}}));
  call.dtype({"out", output.out}, {heads.dtype, DType::float32});
  call.output({"out", output.out}, row_heads.then({{"dim", heads.v_dim}}));
  if (output.lse) {
    call.dtype({"out.lse", *output.lse}, {DType::float32});
    call.output({"out.lse", *output.lse}, row_heads);
  }
  if (options.alibi_slopes) {
    call.dtype({"alibi_slopes", *options.alibi_slopes}, {DType::float32});
    call.input({"alibi_slopes", *options.alibi_slopes}, {{"q_heads", heads.q_heads}});
  }
  if (options.mask) {
    call.dtype({"mask", *options.mask}, {DType::boolean, DType::float32, heads.dtype});
    call.input({"mask", *options.mask},
               (options.mask->rank > row_heads.rank() ? row_heads : rows).then({{"M"}}));
  }
  check_logit_options(call, heads, options);
}

AttendArguments attend_arguments(Staging& staging, const Tensor& q, const CacheView& cache,
                                 const Output& output, const RunOptions& options) {
  const bool is_batched = q.rank == 4;
  AttendArguments arguments;
  arguments.q = rows_view(staging.input(q), is_batched);
  arguments.cache = cache;
  arguments.scale = scale_of(options.scale, cache.qk_dim);
  arguments.softcap = static_cast<float>(options.softcap.value_or(0));
  arguments.result.out = rows_view(staging.output(output.out), is_batched);
  arguments.result.lse_from_log2 = from_log2(options.lse_base);
  if (output.lse) arguments.result.lse = rows_view(staging.output(*output.lse), is_batched);
  if (const auto& sinks = options.sinks) {
    arguments.result.sinks = {.data = staging.input(*sinks).data, .head_stride = 1, .dtype = sinks->dtype};
  }
  if (const auto& slopes = options.alibi_slopes) {
    arguments.alibi_slopes = static_cast<const float*>(staging.input(*slopes).data);
  }
  if (const auto& mask = options.mask; mask && mask->elements() > 0) {
    arguments.mask = rows_view(staging.input(*mask), is_batched, mask->rank == q.rank);
    arguments.mask_columns = mask->shape[mask->rank - 1];
  }
  return arguments;
}

}  // namespace cascadekv
