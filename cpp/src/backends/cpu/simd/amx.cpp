// The AVX-512 kernels, with wide tiles of 16-bit queries on AMX.
#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512bf16,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512bf16,fma")
#endif

#include "backends/cpu/simd/amx_multiplier.h"
#include "backends/cpu/simd/pair_attention.h"

namespace cascadekv::cpu {
namespace {

bool suits_amx(DType dtype, DType kv_dtype) {
  return dtype != DType::float32 && (kv_dtype == dtype || kv_dtype == DType::float8_e4m3fn);
}

void attend_wide(const Run& run, const Task& task) {
  const DType dtype = run.arguments.q.dtype;
  if (!suits_amx(dtype, run.arguments.cache.dtype)) {
    avx512_kernels().attend_wide(run, task);
  } else if (dtype == DType::float16) {
    attend_in_pairs<AmxMultiplier, Float16>(run, task);
  } else {
    attend_in_pairs<AmxMultiplier, BFloat16>(run, task);
  }
}

/// Fitted to one Emerald Rapids core at dim 128.
WideCost wide_cost(const Heads& heads) {
  if (!suits_amx(heads.dtype, heads.kv_dtype)) return avx512_kernels().wide_cost(heads);
  const double steps = ceil_div(heads.dim, kStep);
  const bool has_parts = heads.dtype == DType::float16;
  return {kTileSide, (has_parts ? 0.3 : 0.1) * steps + 0.28, (has_parts ? 14 : 7) * steps, 1.35 * heads.dim};
}

}  // namespace

const Kernels& amx_kernels() {
  static const Kernels kernels = avx512_kernels().with_wide("amx", attend_wide, wide_cost);
  return kernels;
}

}  // namespace cascadekv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
