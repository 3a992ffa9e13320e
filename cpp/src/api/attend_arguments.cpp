#include "api/attend_arguments.h"

#include <cmath>

#include "api/cache_view.h"

namespace cascadekv {
namespace {

constexpr int64_t kMaxHeads = 1 << 16;

void add_scalars(const Call& call, const RunOptions& options, int32_t dim, AttendArguments& arguments) {
  const double scale = options.scale.value_or(1 / std::sqrt(dim));
  arguments.scale = static_cast<float>(scale);
  if (!std::isfinite(arguments.scale)) call.fail("scale is ", scale, ", expected a finite float32");
  if (!options.softcap) return;
  arguments.softcap = static_cast<float>(*options.softcap);
  if (!std::isnormal(arguments.softcap) || arguments.softcap < 0) {
    call.fail("softcap is ", *options.softcap, ", expected a finite float32 above 0");
  }
}

void add_mask(const Call& call, const Tensor& mask, const Heads& heads, const Axes& rows,
              AttendArguments& arguments) {
  const bool is_per_head = mask.rank > rows.rank() + 1;
  call.dtype({"mask", mask}, {DType::boolean, DType::float32, heads.dtype});
  call.input({"mask", mask},
             is_per_head ? rows.then({{"q_heads", heads.q_heads}, {"M"}}) : rows.then({{"M"}}));
  if (mask.elements() == 0) return;
  arguments.mask = rows_view(call.placed(mask), rows.rank() == 2, is_per_head);
  arguments.mask_columns = mask.shape[mask.rank - 1];
}

}  // namespace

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
  if (shape.head_dim < 1 || shape.head_dim > kMaxHeadDim) {
    call.fail("head_dim is ", shape.head_dim, ", expected 1 to ", kMaxHeadDim);
  }
  return {static_cast<int32_t>(shape.q_heads),
          static_cast<int32_t>(shape.kv_heads),
          static_cast<int32_t>(shape.head_dim),
          static_cast<int32_t>(shape.head_dim),
          shape.dtype,
          kv_dtype,
          options.batch_invariant};
}

AttendArguments attend_arguments(const Call& call, const Heads& heads, const Axes& rows, const Tensor& q,
                                 const CacheView& cache, const Output& output, const RunOptions& options) {
  const bool is_batched = rows.rank() == 2;
  const Axes lse_axes = rows.then({{"q_heads", heads.q_heads}});
  const Axes q_axes = lse_axes.then({{"dim", heads.qk_dim}});
  call.dtype({"q", q}, {heads.dtype});
  call.input({"q", q}, q_axes);
  call.dtype({"out", output.out}, {heads.dtype, DType::float32});
  call.output({"out", output.out}, q_axes);

  AttendArguments arguments;
  arguments.q = rows_view(call.placed(q), is_batched);
  arguments.cache = with_scales(call, cache, options.scales);
  arguments.result.out = rows_view(call.placed(output.out, true), is_batched);
  arguments.result.lse_from_log2 = from_log2(options.lse_base);
  if (output.lse) {
    call.dtype({"out.lse", *output.lse}, {DType::float32});
    call.output({"out.lse", *output.lse}, lse_axes);
    arguments.result.lse = rows_view(call.placed(*output.lse, true), is_batched);
  }
  if (options.sinks) {
    call.floating({"sinks", *options.sinks});
    call.input({"sinks", *options.sinks}, {{"q_heads", heads.q_heads}});
    arguments.result.sinks = {
        .data = call.placed(*options.sinks).data, .head_stride = 1, .dtype = options.sinks->dtype};
  }
  if (options.mask) add_mask(call, *options.mask, heads, rows, arguments);
  add_scalars(call, options, heads.qk_dim, arguments);
  return arguments;
}

}  // namespace cascadekv
