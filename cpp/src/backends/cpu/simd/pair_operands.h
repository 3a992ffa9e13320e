// Matrices as AMX and AVX512-BF16 multiply them: tiles of 16 x 16 words, each word a pair of bfloat16.
//
// A float16 is exactly the sum of two bfloat16 "parts". On AMX, multiplying part by part is still several
// times as fast as float32 arithmetic in vectors.
#pragma once

#include "backends/cpu/simd/avx512.h"

namespace cascadekv::cpu {
namespace {

inline constexpr int32_t kTileSide = 16;
inline constexpr int32_t kTileWords = kTileSide * kTileSide;
inline constexpr int32_t kStep = 2 * kTileSide;  ///< The depth of one product of tiles.

template <typename Element>
inline constexpr int kPartsOf = std::is_same_v<Element, Float16> ? 2 : 1;

/// 32 numbers, which are one row of a tile in each part.
template <int kParts>
struct Parts {
  using Math = VectorMath<Avx512>;
  using Floats = Avx512::Floats;
  using Ints = Avx512::Ints;

  Ints words[kParts];

  static Parts of(Floats low, Floats high) {
    if constexpr (kParts == 1) {
      return {round(low, high)};
    } else {
      return {round(high_part(low), high_part(high)), round(low - high_part(low), high - high_part(high))};
    }
  }

  /// From `channel` on, with zeros past `dim`. Like any vector load, it divides by kLoadDivisor.
  template <typename Element>
  [[gnu::always_inline]] static Parts read(const Element* row, const PagesView& layout, int32_t channel,
                                           int32_t dim) {
    if (layout.quad_stride != 4 || channel + kStep > dim) [[unlikely]] {
      return gather(row + layout.channel_offset(channel), layout, std::min(kStep, dim - channel));
    }
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return {reinterpret_cast<Ints>(_mm512_loadu_si512(row + channel))};
    } else {
      return of(Math::load(row + channel), Math::load(row + channel + Math::kLanes));
    }
  }

 private:
  static Floats high_part(Floats x) {
    return reinterpret_cast<Floats>(reinterpret_cast<Ints>(x) & 0xffff0000U);
  }
  static Ints round(Floats low, Floats high) {
    return reinterpret_cast<Ints>(_mm512_cvtne2ps_pbh(high, low));
  }

  template <typename Element>
  [[gnu::noinline]] static Parts gather(const Element* source, const PagesView& layout, int32_t count) {
    std::array<float, kStep> widened{};
    Math::widen(widened.data(), source, layout, count);
    return of(Math::load(widened.data()), Math::load(&widened[Math::kLanes]));
  }
};

/// Tiles [index, step, part]. `index` runs along the rows of a left operand or the columns of a right one.
template <int kParts>
struct TiledMatrix {
  float* data;
  int64_t steps;

  static size_t words_for(int32_t extent, int32_t depth) { return size_t{kParts} * extent * depth / 2; }

  [[nodiscard]] float* tile(int64_t index, int64_t step, int part) const {
    return data + ((index * steps + step) * kParts + part) * kTileWords;
  }
  /// The submatrix that starts at tile [indices, skipped_steps].
  [[nodiscard]] TiledMatrix from(int32_t indices, int32_t skipped_steps) const {
    return {tile(indices, skipped_steps, 0), steps};
  }
  void store(int64_t index, int64_t step, int part, int64_t row, Avx512::Ints words) const {
    Avx512::store(tile(index, step, part) + row * kTileSide, reinterpret_cast<Avx512::Floats>(words));
  }
  /// Into a left operand.
  void store_row(uint32_t row, int32_t step, const Parts<kParts>& parts) const {
    for (int part = 0; part < kParts; ++part)
      store(row / kTileSide, step, part, row % kTileSide, parts.words[part]);
  }
};

/// Swaps bit kBit of each word's row with that of its column. Doing so for all four bits transposes a tile.
template <size_t kBit, size_t... kColumn>
[[gnu::always_inline]] inline void swap_bit(Avx512::Ints (&rows)[kTileSide],
                                            std::index_sequence<kColumn...>) {
#pragma GCC unroll 16
  for (size_t row = 0; row < kTileSide; ++row) {
    if ((row & kBit) != 0) continue;
    const Avx512::Ints upper = rows[row];
    const Avx512::Ints lower = rows[row + kBit];
    rows[row] =
        __builtin_shufflevector(upper, lower, (kColumn & kBit ? kColumn - kBit + kTileSide : kColumn)...);
    rows[row + kBit] =
        __builtin_shufflevector(upper, lower, (kColumn & kBit ? kColumn + kTileSide : kColumn + kBit)...);
  }
}

[[gnu::always_inline]] inline void transpose(Avx512::Ints (&rows)[kTileSide]) {
  constexpr std::make_index_sequence<kTileSide> kColumns;
  swap_bit<1>(rows, kColumns);
  swap_bit<2>(rows, kColumns);
  swap_bit<4>(rows, kColumns);
  swap_bit<8>(rows, kColumns);
}

/// Pairs the 32 channels of two keys, for two tiles. Groups of four channels go to the two tiles alternately.
inline std::array<Avx512::Ints, 2> interleave(Avx512::Ints first, Avx512::Ints second) {
  const auto a = reinterpret_cast<__m512i>(first);
  const auto b = reinterpret_cast<__m512i>(second);
  return {reinterpret_cast<Avx512::Ints>(_mm512_unpacklo_epi16(a, b)),
          reinterpret_cast<Avx512::Ints>(_mm512_unpackhi_epi16(a, b))};
}

/// Copies a row of sums over interleaved values, putting its channels back in order.
inline void deinterleave(float* target, const float* sums, int32_t channels) {
  for (int32_t first = 0; first < channels; first += kStep) {
    const Avx512::Floats a = Avx512::load(sums + first);
    const Avx512::Floats b = Avx512::load(sums + first + kTileSide);
    Avx512::store(target + first,
                  __builtin_shufflevector(a, b, 0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23));
    Avx512::store(target + first + kTileSide, __builtin_shufflevector(a, b, 8, 9, 10, 11, 24, 25, 26, 27, 12,
                                                                      13, 14, 15, 28, 29, 30, 31));
  }
}

/// The extent of a product, and where it goes.
struct Product {
  float* data;
  int64_t pitch;
  int32_t rows;     ///< At most 32.
  int32_t columns;  ///< A multiple of 32.
  int32_t steps;
};

}  // namespace
}  // namespace cascadekv::cpu
