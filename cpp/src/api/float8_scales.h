// The scales of a float8 KVCache: one for each layer and KV head, either given or fitted to the first tokens.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "api/call.h"
#include "cascadekv/kv.h"

namespace cascadekv {

/// Those of K, or of V.
class Float8Scales {
 public:
  /// `name` is the option's.
  Float8Scales(const Call& call, std::string_view name, const Scale& given, int32_t layers, int32_t kv_heads);

  /// Checks the scale of one `attend`. It may set the layer's before any token, and must otherwise repeat it.
  /// Returns the values to set, if any. An array is fetched, which waits for the device.
  [[nodiscard]] std::optional<std::vector<float>> check(const Call& call, int32_t layer,
                                                        const Scale& given) const;
  void set(int32_t layer, const std::vector<float>& values);

  /// Until a layer has seen enough tokens, raises its scales to suit the `new_tokens` [tokens, kv_heads,
  /// dim], and requantizes what is `stored`, a contiguous float8 array of that form. Only then does it wait.
  void fit(int32_t layer, const Tensor& new_tokens, const Tensor& stored);

  [[nodiscard]] bool is_fitting() const;

  [[nodiscard]] HeadScales view(int32_t layer) const;
  /// float32 [layers, kv_heads]
  [[nodiscard]] const std::shared_ptr<void>& memory() const { return on_device_; }

 private:
  struct Layer {
    std::vector<float> values;  ///< Empty until they are given, or the first tokens come.
    int64_t tokens_to_fit = 0;
  };

  void store(int32_t layer, std::vector<float> values);

  std::string_view name_;
  Backend& backend_;
  int32_t kv_heads_;
  std::vector<Layer> layers_;
  std::shared_ptr<void> on_device_;  // float32 [layers, kv_heads]
};

}  // namespace cascadekv
