// Shaders specialized for a call. Each is compiled once, when it is first needed.
#pragma once

#include <compare>
#include <map>
#include <mutex>

#include "backends/vulkan/card.h"
#include "backends/vulkan/shaders.h"
#include "contract/common.h"

namespace cascadekv::vulkan {

/// Every device can run a workgroup of this size.
inline constexpr int32_t kPortableThreads = 128;

/// The specialization constants, which the shaders explain. A shader ignores those that it does not declare.
struct Variant {
  int32_t threads = kPortableThreads;
  int32_t input_type = 0;
  int32_t run = 1;
  int32_t rows = 0;
  int32_t padded_dim = 0;
  int32_t dim = 0;
  int32_t step_keys = 0;
  int32_t m = 0;  ///< Not 0 for a shader that uses cooperative matrices.
  int32_t n = 0;
  int32_t k = 0;
  int32_t edits_scores = 0;
  int32_t is_software = 0;

  auto operator<=>(const Variant&) const = default;
};

/// The push constants: which part of a larger job one dispatch is.
struct Part {
  uint32_t first_group = 0;
  int32_t leg = 0;
};

/// All shaders have one layout: a Part, and their arguments in a uniform buffer.
class Pipelines {
 public:
  Pipelines(const Card& card, const Driver& driver);

  [[nodiscard]] VkDescriptorSetLayout set_layout() const { return set_layout_; }
  [[nodiscard]] VkPipelineLayout layout() const { return layout_; }
  VkPipeline get(Shader shader, const Variant& variant);

 private:
  [[nodiscard]] VkPipeline compile(Spirv code, const Variant& variant) const;

  const Card& card_;
  const Driver& driver_;
  VkDescriptorSetLayout set_layout_ = VK_NULL_HANDLE;
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  std::mutex mutex_;
  std::map<Shader, std::map<Variant, VkPipeline>> compiled_;
};

}  // namespace cascadekv::vulkan
