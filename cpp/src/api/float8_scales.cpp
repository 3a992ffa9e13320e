#include "api/float8_scales.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "api/strided.h"
#include "cascadekv/array.h"

namespace cascadekv {
namespace {

constexpr float kLargestFloat8 = 448;
/// Later tokens may be this many times the largest fitted one before they saturate. float8 keeps its full
/// precision over a range of 2^14, so the small values lose little by it.
constexpr float kGrowthAllowed = 16;
/// A lone first token is no guide: the values of an attention sink are far smaller than the others.
constexpr int64_t kTokensToFit = 64;
/// Of a head that has seen only zeros.
constexpr float kSmallestFittedScale = 0x1p-60F;

/// The values of a number, or of a float32 array on any device.
std::vector<float> values_of(const Call& call, std::string_view name, const Scale& scale) {
  std::vector<float> values;
  if (const auto* array = std::get_if<Tensor>(&scale)) {
    call.dtype({name, *array}, {DType::float32});
    const Array host = to_device(*array, {});
    const auto* first = static_cast<const float*>(host.tensor().data);
    values.assign(first, first + array->elements());
  } else {
    values = {static_cast<float>(std::get<double>(scale))};
  }
  for (const float value : values) {
    if (!std::isnormal(value) || value < 0)
      call.fail(name, " holds ", value, ", expected a finite float32 above 0");
  }
  return values;
}

std::string listed(const std::vector<float>& values) {
  std::string list;
  for (const float value : values) list += text(list.empty() ? "[" : ", ", value);
  return list + "]";
}

/// The largest finite magnitude of each head of contiguous [tokens, heads, dim], as bits. They order as the
/// numbers do, and `infinity` is the first that is not finite.
template <typename Bits>
std::vector<Bits> largest_bits(const Tensor& tokens, Bits infinity) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  std::vector<Bits> largest(tokens.shape[1], 0);
  const auto* next = static_cast<const Bits*>(tokens.data);
  for (int64_t token = 0; token < tokens.shape[0]; ++token) {
    for (Bits& head : largest) {
      Bits most = head;
      for (int64_t channel = 0; channel < tokens.shape[2]; ++channel) {
        const Bits magnitude = next[channel] & kMagnitude;
        most = std::max<Bits>(most, magnitude < infinity ? magnitude : 0);
      }
      head = most;
      next += tokens.shape[2];
    }
  }
  return largest;
}

std::vector<float> largest_magnitudes(const Tensor& tokens) {
  const Array host = to_device(tokens, {});
  std::vector<float> largest;
  if (tokens.dtype == DType::float32) {
    for (const int32_t bits : largest_bits<int32_t>(host.tensor(), 0x7f800000)) {
      largest.push_back(std::bit_cast<float>(bits));
    }
  } else if (tokens.dtype == DType::bfloat16) {
    for (const int32_t bits : largest_bits<std::int16_t>(host.tensor(), 0x7f80)) {
      largest.push_back(std::bit_cast<float>(bits << 16));
    }
  } else {
    for (const int32_t bits : largest_bits<std::int16_t>(host.tensor(), 0x7c00)) {
      largest.push_back(std::bit_cast<float>(bits << 13) * 0x1p112F);  // Rebiases the exponent.
    }
  }
  return largest;
}

/// A power of two, so that raising it later rounds no stored value again unless that becomes subnormal.
float scale_for(float largest) {
  return std::exp2(
      std::ceil(std::log2(std::max(kSmallestFittedScale, largest / kLargestFloat8 * kGrowthAllowed))));
}

/// The float8_e4m3fn number `code` over 2^shift, rounded to nearest even.
std::uint8_t divided(int code, int shift) {
  const int exponent = (code >> 3) & 15;
  if ((code & 0x7f) == 0x7f) return code;  // NaN
  if (exponent > shift) return code - (shift << 3);
  const int significand = (code & 7) + (exponent == 0 ? 0 : 8);
  const double subnormal = std::ldexp(significand, std::max(exponent, 1) - 1 - shift);
  return (code & 0x80) | static_cast<int>(std::nearbyint(subnormal));
}

/// `stored` is contiguous [tokens, heads, dim]. Returns a host copy of it under the new scales.
Array requantized(const Tensor& stored, const std::vector<float>& old_scales,
                  const std::vector<float>& scales) {
  Array host = to_device(stored, {});
  const auto [tokens, heads, dim] = std::tuple(stored.shape[0], stored.shape[1], stored.shape[2]);
  for (int64_t head = 0; head < heads; ++head) {
    const int shift = std::ilogb(scales[head]) - std::ilogb(old_scales[head]);
    std::array<std::uint8_t, 256> table{};
    for (int code = 0; code < std::ssize(table); ++code) table[code] = divided(code, shift);
    for (int64_t token = 0; token < tokens && shift > 0; ++token) {
      auto* first = static_cast<std::uint8_t*>(host.tensor().data) + (token * heads + head) * dim;
      for (std::uint8_t& code : std::span(first, dim)) code = table[code];
    }
  }
  return host;
}

}  // namespace

Float8Scales::Float8Scales(const Call& call, std::string_view name, const Scale& given, int32_t layers,
                           int32_t kv_heads)
    : name_(name),
      backend_(call.backend()),
      kv_heads_(kv_heads),
      layers_(layers, {{}, kTokensToFit}),
      on_device_(backend_.allocate(sizeof(float) * layers * kv_heads)) {
  if (std::holds_alternative<std::monostate>(given)) return;
  if (const auto* array = std::get_if<Tensor>(&given); array != nullptr && array->rank > 0) {
    const Axes by_layer{{"layers", layers}};
    call.shape({name, *array}, array->rank == 1 ? by_layer : by_layer.then({{"kv_heads", kv_heads}}));
  }
  const std::vector<float> values = values_of(call, name, given);
  const int64_t repeats = int64_t{layers} * kv_heads / std::ssize(values);
  for (int32_t layer = 0; layer < layers; ++layer) {
    std::vector<float> own(kv_heads);
    for (int32_t head = 0; head < kv_heads; ++head)
      own[head] = values[(int64_t{layer} * kv_heads + head) / repeats];
    set(layer, own);
  }
}

std::optional<std::vector<float>> Float8Scales::check(const Call& call, int32_t layer,
                                                      const Scale& given) const {
  if (std::holds_alternative<std::monostate>(given)) return std::nullopt;
  std::vector<float> values = values_of(call, name_, given);
  values.resize(kv_heads_, values.front());
  const std::vector<float>& own = layers_[layer].values;
  if (own.empty()) return values;
  if (values != own) call.fail(name_, " is ", listed(values), ", but layer ", layer, " has ", listed(own));
  return std::nullopt;
}

void Float8Scales::set(int32_t layer, const std::vector<float>& values) {
  store(layer, values);
  layers_[layer].tokens_to_fit = 0;
}

void Float8Scales::store(int32_t layer, std::vector<float> values) {
  backend_.copy(static_cast<float*>(on_device_.get()) + int64_t{layer} * kv_heads_, values.data(),
                sizeof(float) * kv_heads_);
  layers_[layer].values = std::move(values);
}

void Float8Scales::fit(int32_t layer, const Tensor& new_tokens, const Tensor& stored) {
  Layer& state = layers_[layer];
  if (state.tokens_to_fit <= 0) return;
  std::vector<float> scales = largest_magnitudes(new_tokens);
  for (size_t head = 0; head < scales.size(); ++head) {
    scales[head] = std::max(scale_for(scales[head]), state.values.empty() ? 0 : state.values[head]);
  }
  if (scales != state.values) {
    if (!state.values.empty() && stored.elements() > 0) {
      backend_.copy(stored.data, requantized(stored, state.values, scales).tensor().data, bytes_in(stored));
    }
    store(layer, scales);
  }
  // Zeros, as a warm-up pass may bring, say nothing of the tokens to come.
  if (std::ranges::min(scales) > kSmallestFittedScale) state.tokens_to_fit -= new_tokens.shape[0];
}

bool Float8Scales::is_fitting() const {
  return std::ranges::any_of(layers_, [](const Layer& layer) { return layer.tokens_to_fit > 0; });
}

HeadScales Float8Scales::view(int32_t layer) const {
  return {.each = static_cast<const float*>(on_device_.get()) + int64_t{layer} * kv_heads_, .stride = 1};
}

}  // namespace cascadekv
