// 64-bit addresses (Address) and signed 64-bit integers (Long). Without shaderInt64 each is a pair of words,
// low one first, in a struct so that arithmetic that would lose a carry does not compile.

#if DIALECT == FULL

#define Address uint64_t
#define Long int64_t

uint64_t pointer(Address address) { return address; }
bool is_null(Address address) { return address == 0ul; }
uint low_word(Address address) { return uint(address); }
Address plus(Address address, Long bytes) { return address + uint64_t(bytes); }

Long as_long(int value) { return value; }
Long as_long(uint value) { return value; }
Long as_long(uvec2 words) { return int64_t(packUint2x32(words)); }
int as_int(Long value) { return int(value); }
bool is_less(Long a, Long b) { return a < b; }
Long plus(Long a, Long b) { return a + b; }
Long times(Long a, Long b) { return a * b; }
Long quotient(Long dividend, int divisor) { return dividend / divisor; }

#else

struct Address {
  uvec2 words;
};

struct Long {
  uvec2 words;
};

uvec2 sum_of_words(uvec2 a, uvec2 b) {
  const uint low = a.x + b.x;
  return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 pointer(Address address) { return address.words; }
bool is_null(Address address) { return address.words == uvec2(0); }
uint low_word(Address address) { return address.words.x; }
Address plus(Address address, Long bytes) { return Address(sum_of_words(address.words, bytes.words)); }

Long as_long(int value) { return Long(uvec2(value, value >> 31)); }
Long as_long(uint value) { return Long(uvec2(value, 0)); }
Long as_long(uvec2 words) { return Long(words); }
int as_int(Long value) { return int(value.words.x); }
Long plus(Long a, Long b) { return Long(sum_of_words(a.words, b.words)); }

bool is_less(Long a, Long b) {
  return a.words.y == b.words.y ? a.words.x < b.words.x : int(a.words.y) < int(b.words.y);
}

Long times(Long a, Long b) {
  uint high;
  uint low;
  umulExtended(a.words.x, b.words.x, high, low);
  return Long(uvec2(low, high + a.words.x * b.words.y + a.words.y * b.words.x));
}

// Of counts. What the high word leaves over is divided one bit at a time.
Long quotient(Long dividend, int divisor) {
  const uvec2 by_word = dividend.words / uint(divisor);
  uint rest = dividend.words.y % uint(divisor);
  if (rest == 0) return Long(by_word);
  uint low = 0;
  for (int bit = 31; bit >= 0; --bit) {
    rest = 2 * rest + ((dividend.words.x >> bit) & 1u);
    if (rest >= uint(divisor)) {
      rest -= uint(divisor);
      low |= 1u << bit;
    }
  }
  return Long(uvec2(low, by_word.y));
}

#endif

Address plus(Address address, int bytes) { return plus(address, as_long(bytes)); }
Address plus(Address address, uint bytes) { return plus(address, as_long(bytes)); }
Long plus(Long a, int b) { return plus(a, as_long(b)); }
Long times(int a, Long b) { return times(as_long(a), b); }
Long times(int a, int b) { return times(as_long(a), as_long(b)); }
bool is_negative(Long value) { return is_less(value, as_long(0)); }

// For a load under a condition. lavapipe hoists a load whose address is the same for all threads out of its
// branch, even if none of them takes it. So this adds a 0 that the compiler cannot prove to be uniform.
Address unhoisted(Address address) { return plus(address, uint(thread_index() & (dispatch.pass >> 31))); }
