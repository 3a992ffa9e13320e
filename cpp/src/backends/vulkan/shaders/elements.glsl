// Loads, stores and conversions of every dtype. A quad is four consecutive channels.

// The build checks each value against the name beside it.
const int kFloat16 = 0;   // DType::float16
const int kBfloat16 = 1;  // DType::bfloat16
const int kFloat32 = 2;   // DType::float32
const int kBool = 3;      // DType::boolean
const int kFloat8 = 6;    // DType::float8_e4m3fn

layout(buffer_reference, buffer_reference_align = 4) buffer Bits32 { uint bits; };
layout(buffer_reference, buffer_reference_align = 8) buffer Bits64 { uvec2 bits; };
layout(buffer_reference, buffer_reference_align = 16) buffer Bits128 { uvec4 bits; };

int size_of(int dtype) { return dtype == kFloat32 ? 4 : dtype == kFloat16 || dtype == kBfloat16 ? 2 : 1; }

Address advanced(Address address, Long elements, int dtype) {
  return plus(address, times(size_of(dtype), elements));
}

Address advanced(Address address, int elements, int dtype) {
  return advanced(address, as_long(elements), dtype);
}

// Turns two float8 values x, in bytes 1 and 3 of a word, into the float16 values x / 256. A subnormal
// stays one, so this needs kKeepsHalfSubnormals.
uint float8_pair_as_halves(uint spread) {
  const uint magnitudes = (spread >> 1) & 0x3F803F80u;
  const uint nans = (magnitudes + 0x00800080u) & 0x40004000u;
  return (spread & 0x80008000u) | magnitudes | nans;
}

uvec2 float8_quad_as_halves(uint bytes) {
  return uvec2(float8_pair_as_halves(((bytes << 8) & 0xFFFFu) | (bytes << 16)),
               float8_pair_as_halves(((bytes >> 8) & 0xFFFFu) | (bytes & 0xFF000000u)));
}

// No step has a subnormal. Read with a leading 1 that it lacks, a subnormal x gives 2^-7 + x / 2.
vec4 float8_quad_as_floats(uint bytes) {
  const uvec4 elements = uvec4(bytes) >> uvec4(0, 8, 16, 24);
  const uvec4 magnitudes = elements & 0x7Fu;
  const vec4 if_normal = uintBitsToFloat((magnitudes << 20) + (120u << 23));
  const uvec4 finite = floatBitsToUint(min(if_normal, 2.0 * if_normal - 1.0 / 64));
  const uvec4 nans = ((magnitudes + 1u) >> 7) * 0x7FC00000u;
  return uintBitsToFloat(finite | nans | (elements >> 7 << 31));
}

// `bits` is a quad as it is stored, in its first one, two or four words.
vec4 widened(uvec4 bits, int dtype) {
  if (dtype == kFloat32) return uintBitsToFloat(bits);
  if (dtype == kBfloat16) return uintBitsToFloat((bits.xxyy << uvec4(16, 0, 16, 0)) & 0xFFFF0000u);
  if (dtype == kFloat8 && !kKeepsHalfSubnormals) return float8_quad_as_floats(bits.x);
  const uvec2 halves = dtype == kFloat8 ? float8_quad_as_halves(bits.x) : bits.xy;
  return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)) * (dtype == kFloat8 ? 256.0 : 1.0);
}

// Rounding is done in integers, because Vulkan lets a conversion truncate.
uint shifted_to_nearest_even(uint bits, int count) {
  return (bits + (1u << (count - 1)) - 1u + ((bits >> count) & 1u)) >> count;
}

uint narrowed_magnitude(float value, int mantissa_bits, int bias) {
  const float magnitude = abs(value);
  if (magnitude < ldexp(1.0, 1 - bias)) {
    return uint(roundEven(magnitude * ldexp(1.0, bias - 1 + mantissa_bits)));
  }
  return shifted_to_nearest_even(floatBitsToUint(magnitude) - (uint(127 - bias) << 23), 23 - mantissa_bits);
}

// To nearest even. float8 saturates.
uint narrowed(float value, int dtype) {
  const uint bits = floatBitsToUint(value);
  if (dtype == kFloat32) return bits;
  if (is_nan(value)) return dtype == kFloat8 ? 0x7Fu : 0x7FFFu;
  if (dtype == kBfloat16) return shifted_to_nearest_even(bits, 16);
  if (dtype == kFloat16) return (bits >> 31 << 15) | min(narrowed_magnitude(value, 10, 15), 0x7C00u);
  return (bits >> 31 << 7) | min(narrowed_magnitude(value, 3, 7), 0x7Eu);
}

#if DIALECT == FULL

layout(buffer_reference, buffer_reference_align = 1) buffer Bits8 { uint8_t bits; };
layout(buffer_reference, buffer_reference_align = 2) buffer Bits16 { uint16_t bits; };

uint load_bits(Address address, int size) {
  if (size == 4) return Bits32(pointer(address)).bits;
  return size == 2 ? uint(Bits16(pointer(address)).bits) : uint(Bits8(pointer(address)).bits);
}

void store_bits(Address address, int size, uint bits) {
  if (size == 4) {
    Bits32(pointer(address)).bits = bits;
  } else if (size == 2) {
    Bits16(pointer(address)).bits = uint16_t(bits);
  } else {
    Bits8(pointer(address)).bits = uint8_t(bits);
  }
}

#else

// Without 8-bit and 16-bit storage, an element is part of the aligned word around it.
Bits32 word_around(Address address) { return Bits32(pointer(address) & uvec2(~3u, ~0u)); }
uint shift_in_word(Address address) { return 8 * (low_word(address) & 3u); }
uint element_mask(int size) { return size == 2 ? 0xFFFFu : 0xFFu; }

uint load_bits(Address address, int size) {
  const uint word = word_around(address).bits;
  return size == 4 ? word : (word >> shift_in_word(address)) & element_mask(size);
}

// Other threads may be storing the rest of the word.
void store_bits(Address address, int size, uint bits) {
  Bits32 word = word_around(address);
  if (size == 4) {
    word.bits = bits;
  } else {
    atomicAnd(word.bits, ~(element_mask(size) << shift_in_word(address)));
    atomicOr(word.bits, (bits & element_mask(size)) << shift_in_word(address));
  }
}

#endif

float load_float(Address address, int dtype) {
  return widened(uvec4(load_bits(address, size_of(dtype))), dtype).x;
}

void store_float(Address address, float value) { Bits32(pointer(address)).bits = floatBitsToUint(value); }

uvec4 packed(uvec4 elements, int size) {
  if (size == 4) return elements;
  if (size == 2) return uvec4(elements.xz | (elements.yw << 16), 0, 0);
  return uvec4(elements.x | (elements.y << 8) | (elements.z << 16) | (elements.w << 24), 0, 0, 0);
}

bool is_whole_quad(Address address, int dtype, int count) {
  return count >= 4 && (low_word(address) & uint(4 * size_of(dtype) - 1)) == 0;
}

// `is_whole` promises four aligned elements. Otherwise only the first `count` are read, and the rest are 0.
uvec4 load_quad_bits(Address address, int dtype, int count, bool is_whole) {
  const int size = size_of(dtype);
  if (is_whole) {
    if (size == 4) return Bits128(pointer(address)).bits;
    if (size == 2) return uvec4(Bits64(pointer(address)).bits, 0, 0);
    return uvec4(Bits32(pointer(address)).bits, 0, 0, 0);
  }
  uvec4 elements = uvec4(0);
  [[unroll]] for (int index = 0; index < 4; ++index) {
    if (index < count) elements[index] = load_bits(plus(address, index * size), size);
  }
  return packed(elements, size);
}

vec4 load_quad(Address address, int dtype, int count) {
  return widened(load_quad_bits(address, dtype, count, is_whole_quad(address, dtype, count)), dtype);
}

void store_quad_bits(Address address, int dtype, int count, uvec4 bits) {
  const int size = size_of(dtype);
  if (!is_whole_quad(address, dtype, count)) {
    for (int index = 0; index < min(count, 4); ++index) {
      store_bits(plus(address, index * size), size, bits[index * size >> 2] >> (8 * (index * size & 3)));
    }
  } else if (size == 4) {
    Bits128(pointer(address)).bits = bits;
  } else if (size == 2) {
    Bits64(pointer(address)).bits = bits.xy;
  } else {
    Bits32(pointer(address)).bits = bits.x;
  }
}

// Writes the first `count` values, or all four.
void store_quad(Address address, int dtype, int count, vec4 values) {
  uvec4 elements = floatBitsToUint(values);
  if (dtype != kFloat32) {
    [[unroll]] for (int index = 0; index < 4; ++index) elements[index] = narrowed(values[index], dtype);
  }
  store_quad_bits(address, dtype, count, packed(elements, size_of(dtype)));
}
