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
  if (run.arguments.cache.dtype == DType::float8_e4m3fn) {
    PairAttention<Multiplier, Query, Float8>(run, task).attend(avx512_kernels());
  } else {
    PairAttention<Multiplier, Query, Query>(run, task).attend(avx512_kernels());
  }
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

  /// Fitted to one Emerald Rapids core at dim 128.
  static WideCost cost(const Heads& heads) {
    const double steps = ceil_div(heads.qk_dim, kStep);
    const bool has_parts = heads.dtype == DType::float16;
    return {kTileSide, (has_parts ? 0.3 : 0.1) * steps + 0.28, (has_parts ? 14 : 7) * steps,
            1.35 * heads.qk_dim};
  }
};

struct Dots {
  static constexpr std::string_view kName = "avx512bf16";

  /// The parts of a float16 would take more products than float32 does.
  static bool takes(DType dtype) { return dtype == DType::bfloat16; }

  static void attend(const Run& run, const Task& task) {
    attend_in_pairs<DotMultiplier, BFloat16>(run, task);
  }

  /// Fitted on Zen 4 at dim 128, in proportion to the float32 kernel there.
  static WideCost cost(const Heads& heads) {
    const double steps = ceil_div(heads.qk_dim, kStep);
    return {DotMultiplier::kStrip, 0.37 * steps + 0.28, 9 * steps, 1.35 * heads.qk_dim};
  }
};

/// What `Family` does not take stays with the AVX-512 kernels.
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

  static WideCost wide_cost(const Heads& heads) {
    return suits(heads.dtype, heads.kv_dtype) ? Family::cost(heads) : avx512_kernels().wide_cost(heads);
  }

  static const Kernels& kernels() {
    static const Kernels table = [] {
      Kernels changed = avx512_kernels();
      changed.name = Family::kName;
      changed.attend_wide = attend_wide;
      changed.wide_cost = wide_cost;
      return changed;
    }();
    return table;
  }
};

}  // namespace

const Kernels& amx_kernels() { return PairTable<Amx>::kernels(); }
const Kernels& avx512bf16_kernels() { return PairTable<Dots>::kernels(); }

}  // namespace cascadekv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
