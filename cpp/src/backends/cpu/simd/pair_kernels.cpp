// The AVX-512 kernels, with wide tiles of 16-bit queries in pairs of bfloat16, on AMX or AVX512-BF16.
#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512bf16,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512bf16,fma")
#endif

#include "backends/cpu/simd/amx_multiplier.h"
#include "backends/cpu/simd/dot_multiplier.h"
#include "backends/cpu/simd/pair_attention.h"

namespace cascadekv::cpu {
namespace {

/// The pages are float8, or of the queries' type.
template <typename Multiplier, typename Query>
void attend_in_pairs(const Run& run, const Task& task) {
  const Kernels& avx512 = avx512_kernels();
  const bool is_done = run.arguments.cache.dtype == DType::float8_e4m3fn
                           ? PairAttention<Multiplier, Query, Float8>(run, task).attend(avx512)
                           : PairAttention<Multiplier, Query, Query>(run, task).attend(avx512);
  if (!is_done) avx512.attend_wide(run, task);
}

struct Amx {
  static constexpr std::string_view kName = "amx";

  static bool takes(DType dtype) { return dtype != DType::float32; }

  static void attend(const Run& run, const Task& task) {
    if (run.arguments.q.dtype == DType::float16) {
      attend_in_pairs<AmxMultiplier, Float16>(run, task);
    } else {
      attend_in_pairs<AmxMultiplier, BFloat16>(run, task);
    }
  }

  static WideTraits traits(DType dtype) {
    return {kTileSide, kStep, dtype == DType::float16 ? kAmxFloat16Rates : kAmxBFloat16Rates};
  }
};

struct DotProducts {
  static constexpr std::string_view kName = "avx512bf16";

  /// Split into two parts, float16 would need more instructions than the float32 kernel does.
  static bool takes(DType dtype) { return dtype == DType::bfloat16; }

  static void attend(const Run& run, const Task& task) {
    attend_in_pairs<DotMultiplier, BFloat16>(run, task);
  }

  static WideTraits traits(DType /*dtype*/) { return {DotMultiplier::kStrip, kStep, kDotProductRates}; }
};

/// The avx512 family, with `Family`'s kernel for the wide tiles whose dtypes it takes.
template <typename Family>
struct PairTable {
  static bool suits(DType dtype, DType kv_dtype) {
    return Family::takes(dtype) && (kv_dtype == dtype || kv_dtype == DType::float8_e4m3fn);
  }

  static void attend_wide(const Run& run, const Task& task) {
    if (suits(run.arguments.q.dtype, run.arguments.cache.dtype)) {
      Family::attend(run, task);
    } else {
      avx512_kernels().attend_wide(run, task);
    }
  }

  static WideTraits wide_traits(const Heads& heads) {
    return suits(heads.dtype, heads.kv_dtype) ? Family::traits(heads.dtype)
                                              : avx512_kernels().wide_traits(heads);
  }

  static const Kernels& kernels() {
    static const Kernels table = [] {
      Kernels changed = avx512_kernels();
      changed.name = Family::kName;
      changed.attend_wide = attend_wide;
      changed.wide_traits = wide_traits;
      return changed;
    }();
    return table;
  }
};

}  // namespace

const Kernels& amx_kernels() { return PairTable<Amx>::kernels(); }
const Kernels& avx512bf16_kernels() { return PairTable<DotProducts>::kernels(); }

}  // namespace cascadekv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
