#include "support/random.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <numeric>

#include "support/floats.h"

namespace cascadekv::test {
namespace {

constexpr int32_t kPoolElements = 1 << 20;
constexpr int32_t kSliceElements = 1 << 13;

Buffer make_pool(DType dtype) {
  Random random("pool");
  Buffer pool({kPoolElements}, dtype);
  for (int64_t index = 0; index < kPoolElements; ++index) {  // The Box-Muller transform.
    const double radius = std::sqrt(-2 * std::log(1 - random.uniform(0, 1)));
    set(pool, {index}, radius * std::cos(random.uniform(0, 2 * std::numbers::pi)));
  }
  return pool;
}

const Buffer& pool_of(DType dtype) {
  static std::map<DType, Buffer> pools;
  if (!pools.contains(dtype)) pools.emplace(dtype, make_pool(dtype));
  return pools.at(dtype);
}

}  // namespace

Random::Random(std::string_view seed) {
  for (const char letter : seed) state_ = next() + static_cast<unsigned char>(letter);
}

/// SplitMix64. Unlike the standard distributions, it gives the same cases with every standard library.
std::uint64_t Random::next() {
  state_ += 0x9e3779b97f4a7c15U;
  std::uint64_t bits = (state_ ^ state_ >> 30U) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31U;
}

int32_t Random::between(int32_t lowest, int32_t highest) {
  return lowest + static_cast<int32_t>(next() % (highest - lowest + 1));
}

double Random::uniform(double lowest, double highest) {
  return lowest + (highest - lowest) * static_cast<double>(next() >> 11U) * 0x1p-53;
}

std::vector<int32_t> Random::permutation(int32_t count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int32_t last = count - 1; last > 0; --last) std::swap(order[last], order[between(0, last)]);
  return order;
}

Buffer Random::normal(const Shape& shape, DType dtype) {
  const Buffer& pool = pool_of(dtype);
  Buffer array(shape, dtype);
  const Tensor flat = reshaped(array, {array.elements()});
  for (int64_t done = 0; done < flat.elements(); done += kSliceElements) {
    const int64_t count = std::min<int64_t>(kSliceElements, flat.elements() - done);
    std::memcpy(address(flat, {done}), address(pool, {between(0, kPoolElements - kSliceElements)}),
                count * size_of(dtype));
  }
  return array;
}

Buffer Random::mask(const Shape& shape, DType dtype) {
  const bool is_bool = dtype == DType::boolean;
  const Buffer entries = is_bool ? filled(1, shape, dtype) : normal(shape, dtype);
  const Tensor flat = reshaped(entries, {entries.elements()});
  for (int64_t index = 0; index < flat.elements(); ++index) {
    if (chance(0.3)) set(flat, {index}, is_bool ? 0 : pick({-kInf, -2e38}));
  }
  return entries;
}

}  // namespace cascadekv::test
