// The vector layer for AVX-512. It needs AVX-512F and AVX-512BW.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {
namespace {  // Two source files compile it, for different targets.

struct Avx512 {
  static constexpr std::string_view kName = "avx512";
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = std::uint32_t __attribute__((vector_size(64)));

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Floats load(const float* source) { return _mm512_loadu_ps(source); }
  static Floats load(const Float16* source) { return _mm512_maskz_cvtph_ps(kAll, load_halves(source)); }
  static Floats load(const BFloat16* source) {
    const auto bits = reinterpret_cast<Ints>(_mm512_maskz_cvtepu16_epi32(kAll, load_halves(source)));
    return reinterpret_cast<Floats>(bits << 16U);
  }
  static Floats load(const Float8* source) {
    using Halves = std::uint16_t __attribute__((vector_size(32)));
    auto halves = reinterpret_cast<Halves>(
        _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
    float8_to_float16(halves);
    return _mm512_maskz_cvtph_ps(kAll, reinterpret_cast<__m256i>(halves));
  }
  static std::array<Floats, 2> load_pair(const Float8* source) {
    using Halves = std::uint16_t __attribute__((vector_size(64)));
    auto halves = reinterpret_cast<Halves>(_mm512_maskz_cvtepi8_epi16(~__mmask32{}, load_halves(source)));
    float8_to_float16(halves);
    const auto both = reinterpret_cast<__m512i>(halves);
    return {_mm512_maskz_cvtph_ps(kAll, __builtin_shufflevector(both, both, 0, 1, 2, 3)),
            _mm512_maskz_cvtph_ps(kAll, __builtin_shufflevector(both, both, 4, 5, 6, 7))};
  }

  static void store(float* target, Floats values) { _mm512_storeu_ps(target, values); }
  static void store(Float16* target, Floats values) {
    store_halves(target, _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
  }
  static void store(BFloat16* target, Floats values) {
    const auto halves = reinterpret_cast<__m512i>(round_to_bfloat16(reinterpret_cast<Ints>(values)));
    store_halves(target, _mm512_maskz_cvtepi32_epi16(kAll, halves));
  }

  static void store_sums(float* target, Floats a, Floats b, Floats c, Floats d) {
    const Floats fours = add_pairs(add_pairs(a, b), add_pairs(c, d));  // Four lanes for each vector.
    const Floats twos = add_pairs(fours, fours);
    const Floats sums = add_pairs(twos, twos);
    std::memcpy(target, &sums, 4 * sizeof(float));
  }

 private:
  /// The unmasked conversions compile to the same instructions, but set off GCC 12's -Wuninitialized.
  static constexpr __mmask16 kAll = 0xffff;

  /// The sums of neighbouring lanes: eight from `a`, then eight from `b`.
  static Floats add_pairs(Floats a, Floats b) {
    const Ints even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, reinterpret_cast<__m512i>(even), b) +
           _mm512_permutex2var_ps(a, reinterpret_cast<__m512i>(even + 1), b);
  }

  static __m256i load_halves(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(source));
  }
  static void store_halves(void* target, __m256i halves) {
    _mm256_storeu_si256(static_cast<__m256i*>(target), halves);
  }
};

}  // namespace
}  // namespace cascadekv::cpu
