// Arithmetic over a vector layer `Isa`, which provides:
//   Floats, Ints, kLanes      compiler vector types, with their operators
//   kRegisters                how many of them the processor holds
//   broadcast(float)          load(const T*) and store(T*, Floats), unaligned, for each element type
//                             except a store of Float8. A load divides the values by kLoadDivisor<T>.
//   load_pair(const Float8*)  optional: two loads for less than twice the price
//   multiply_add(a, b, c)     a * b + c
//   store_sums(out, v[4])     the sum of each of four vectors
#pragma once

#include "backends/cpu/simd/prelude.h"

namespace cascadekv::cpu {

/// Rounds the bits of floats to bfloat16, in the low half of each lane, as the scalar store does.
template <typename Ints>
static Ints round_to_bfloat16(Ints bits) {
  const Ints rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
  return (bits & 0x7fffffffU) > 0x7f800000U ? Ints{} + 0x7fc0U : rounded;
}

template <typename Isa>
struct VectorMath : Isa {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Isa::broadcast, Isa::kLanes, Isa::load, Isa::multiply_add, Isa::store;

  /// Ignores a NaN in `candidate`.
  static Floats max(Floats maximum, Floats candidate) { return candidate > maximum ? candidate : maximum; }

  /// Lane i of the result is lane i ^ kDistance.
  template <size_t kDistance, size_t... kLane>
  static Floats swap_lanes(Floats values, std::index_sequence<kLane...> /*lanes*/) {
    return Floats{values[kLane ^ kDistance]...};
  }

  /// Combines all lanes, pairwise.
  template <size_t kDistance = kLanes / 2, typename Combine>
  static float reduce(Floats values, Combine combine) {
    values = combine(values, swap_lanes<kDistance>(values, std::make_index_sequence<kLanes>{}));
    if constexpr (kDistance > 1) return reduce<kDistance / 2>(values, combine);
    return values[0];
  }

  static Floats add(Floats a, Floats b) { return a + b; }
  static float max_of(Floats values) { return reduce(values, max); }
  static float sum_of(Floats values) { return reduce(values, add); }

  /// Horner's rule. The coefficient of the highest power comes first.
  template <size_t kTerms>
  static Floats polynomial(const std::array<float, kTerms>& series, Floats x) {
    Floats sum = broadcast(series[0]);
    for (size_t term = 1; term < kTerms; ++term) sum = multiply_add(sum, x, broadcast(series[term]));
    return sum;
  }

  /// e^x for x <= 0, to 3e-7. NaN stays NaN. It is 0 below x = -64, which avoids slow subnormals.
  static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
    constexpr std::array kSeries{1.3264727e-3F, 9.6715126e-3F, 5.5507337e-2F,
                                 2.4022242e-1F, 6.9314698e-1F, 1.0F};
    const Floats rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
    const Floats fraction = multiply_add(x, broadcast(kLog2E), kRounder - rounded);
    const Floats power = polynomial(kSeries, fraction);
    const auto two_to_whole = reinterpret_cast<Floats>((reinterpret_cast<Ints>(rounded) + 127U) << 23U);
    return x < -64.0F ? Floats{} : power * two_to_whole;
  }

  /// cap * tanh(logits / cap), to a relative 5e-7.
  static Floats softcap(Floats logits, float cap) {
    const Floats x = logits / cap;
    const Floats decay = exp(-2 * max(x, -x));
    const Floats magnitude = cap * ((1 - decay) / (1 + decay));
    // Near zero, 1 - decay loses digits, and under a huge cap x itself underflows. So there the logits are
    // multiplied by the Taylor series of tanh(x) / x.
    constexpr std::array kSeries{-1382.0F / 155925, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F};
    const Floats square = x * x;
    const Floats far = x < 0 ? -magnitude : magnitude;
    return square < 0.16F ? logits * polynomial(kSeries, square) : far;
  }

  /// Works on whole vectors of logits. A cap of 0 is none.
  static void scale_and_cap(float* logits, int32_t count, float scale, float cap) {
    if (scale != 1) {
      for (int32_t index = 0; index < count; index += kLanes)
        store(logits + index, load(logits + index) * scale);
    }
    if (cap == 0) return;
    for (int32_t index = 0; index < count; index += kLanes)
      store(logits + index, softcap(load(logits + index), cap));
  }

  /// Loads kCount vectors. Of two bfloat16 vectors, the first gets the even elements and the second the odd
  /// ones, which is cheaper than keeping their order.
  template <int kCount, typename Element>
  [[gnu::always_inline]] static std::array<Floats, kCount> load_vectors(const Element* source) {
    if constexpr (kCount == 1) {
      return {load(source)};
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      Floats loaded;
      std::memcpy(&loaded, source, sizeof(loaded));
      const auto pairs = reinterpret_cast<Ints>(in_register(loaded));
      return {reinterpret_cast<Floats>(pairs << 16U), reinterpret_cast<Floats>(pairs & 0xffff0000U)};
    } else if constexpr (requires { Isa::load_pair(source); }) {
      return Isa::load_pair(source);
    } else {
      return {load(source), load(source + kLanes)};
    }
  }

  /// Keeps the compiler from loading a vector again for each of its uses.
  [[gnu::always_inline]] static Floats in_register(Floats values) {
#ifdef __x86_64__
    asm("" : "+v"(values));
#endif
    return values;
  }

  /// Copies channels [begin, end) of a key, in any layout. `begin` is a multiple of 4.
  template <typename Element>
  static void gather(Element* target, const Element* key, const PagesView& layout, int32_t begin,
                     int32_t end) {
    const Element* quad = key + layout.channel_offset(begin);
    const int64_t stride = layout.quad_stride;
    for (; begin + 4 <= end; begin += 4, target += 4, quad += stride)
      std::memcpy(target, quad, 4 * sizeof(Element));
    for (int32_t lane = 0; lane < std::min(3, end - begin); ++lane)
      std::memcpy(target + lane, quad + lane, sizeof(Element));
  }

  /// Reads the `dim` channels of one key as floats, and zeroes the rest of the last vector.
  template <typename Element>
  static void widen(float* target, const Element* source, const PagesView& layout, int32_t dim) {
    int32_t channel = 0;
    if (layout.quad_stride == 4) {
      for (; channel + kLanes <= dim; channel += kLanes) store(target + channel, load(source + channel));
    }
    for (; channel < dim; channel += kLanes) {
      std::array<Element, kLanes> gathered{};
      gather(gathered.data(), source, layout, channel, std::min(dim, channel + kLanes));
      store(target + channel, load(gathered.data()));
    }
  }

  /// Calls action(Element{}) for a floating dtype.
  template <typename Action>
  static void with_element(DType dtype, Action action) {
    switch (dtype) {
      case DType::float16: return action(Float16{});
      case DType::bfloat16: return action(BFloat16{});
      default: return action(float{});
    }
  }

  template <typename Action>
  static void with_cache_element(DType dtype, Action action) {
    dtype == DType::float8_e4m3fn ? action(Float8{}) : with_element(dtype, action);
  }

  static void accumulate(float* target, const void* source, DType dtype, float weight, int32_t count) {
    with_element(dtype, [&]<typename Element>(Element) {
      const auto* elements = static_cast<const Element*>(source);
      int32_t index = 0;
      for (; index + kLanes <= count; index += kLanes) {
        store(target + index, multiply_add(load(elements + index), broadcast(weight), load(target + index)));
      }
      for (; index < count; ++index) target[index] += weight * to_float(elements[index]);
    });
  }

  static void narrow(void* target, DType dtype, const float* source, float factor, int32_t count) {
    with_element(dtype, [&]<typename Element>(Element) {
      auto* elements = static_cast<Element*>(target);
      int32_t index = 0;
      for (; index + kLanes <= count; index += kLanes) store(elements + index, load(source + index) * factor);
      for (; index < count; ++index) cpu::store(elements + index, source[index] * factor);
    });
  }

  /// Rounds as the scalar store does.
  static void store_float8(Float8* target, Floats values) {
    const auto bits = reinterpret_cast<Ints>(values);
    const Ints unsigned_bits = bits & 0x7fffffffU;
    const Ints largest = Ints{} + std::bit_cast<std::uint32_t>(kLargestFloat8);
    const Ints magnitude = unsigned_bits < largest ? unsigned_bits : largest;
    const Ints normal = (magnitude - ((127U - 7U) << 23U) + 0x7ffffU + (magnitude >> 20U & 1U)) >> 20U;
    const auto subnormal = reinterpret_cast<Ints>(reinterpret_cast<Floats>(magnitude) + 0x1p14F);
    const Ints finite = magnitude < 0x3c800000U ? subnormal : normal;
    const Ints codes = (bits >> 24U & 0x80U) | (unsigned_bits > 0x7f800000U ? Ints{} + 0x7fU : finite);
    for (int lane = 0; lane < kLanes; ++lane) target[lane].bits = codes[lane];
  }

  static void quantize(Float8* target, const void* source, DType dtype, float scale, int32_t count) {
    with_element(dtype, [&]<typename Element>(Element) {
      const auto* elements = static_cast<const Element*>(source);
      int32_t index = 0;
      for (; index + kLanes <= count; index += kLanes)
        store_float8(target + index, load(elements + index) / scale);
      for (; index < count; ++index) cpu::store(target + index, to_float(elements[index]) / scale);
    });
  }

  /// One row of q times `scale`, padded with zeros to `padded` channels.
  static void load_query(float* target, const AttendArguments& arguments, const Row& row, float scale,
                         int32_t padded) {
    std::fill_n(target, padded, 0.0F);
    accumulate(target, row_address(arguments.q, row.query.row, row.head), arguments.q.dtype, scale,
               arguments.cache.qk_dim);
  }

  static void prefetch(const void* begin, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += kCacheLine)
      __builtin_prefetch(static_cast<const char*>(begin) + offset, 0, 2);
  }
};

}  // namespace cascadekv::cpu
