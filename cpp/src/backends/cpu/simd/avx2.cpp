// The vector layer for AVX2 with FMA and F16C.
#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "backends/cpu/simd/kernel_table.h"

namespace cascadekv::cpu {
namespace {

struct Avx2 {
  static constexpr std::string_view kName = "avx2";
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(32)));
  using Ints = std::uint32_t __attribute__((vector_size(32)));

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Floats load(const float* source) { return _mm256_loadu_ps(source); }
  static Floats load(const Float16* source) { return _mm256_cvtph_ps(load_halves(source)); }
  static Floats load(const BFloat16* source) {
    // One shuffle, since the load does the broadcast. An index of -1 gives a zero byte.
    const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                            -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(source)), spread));
  }
  static Floats load(const Float8* source) {
    using Halves = std::uint16_t __attribute__((vector_size(16)));
    auto halves = reinterpret_cast<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
    float8_to_float16(halves);
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves));
  }
  static std::array<Floats, 2> load_pair(const Float8* source) {
    using Halves = std::uint16_t __attribute__((vector_size(32)));
    auto halves = reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(load_halves(source)));
    float8_to_float16(halves);
    const auto both = reinterpret_cast<__m256i>(halves);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(both)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1))};
  }

  static void store(float* target, Floats values) { _mm256_storeu_ps(target, values); }
  static void store(Float16* target, Floats values) {
    store_halves(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static void store(BFloat16* target, Floats values) {
    const auto halves = reinterpret_cast<__m256i>(round_to_bfloat16(reinterpret_cast<Ints>(values)));
    store_halves(target,
                 _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }

  static void store_sums(float* target, Floats a, Floats b, Floats c, Floats d) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    _mm_storeu_ps(target, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  }

 private:
  static __m128i load_halves(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
  }
  static void store_halves(void* target, __m128i halves) {
    _mm_storeu_si128(static_cast<__m128i*>(target), halves);
  }
};

}  // namespace

const Kernels& avx2_kernels() { return KernelTable<Avx2>::kKernels; }

}  // namespace cascadekv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
