// Shaders specialized for a call. Each is compiled once, when it is first needed.
#pragma once

#include <compare>
#include <map>
#include <mutex>

#include "backends/vulkan/physical_device.h"
#include "backends/vulkan/shaders.h"
#include "contract/common.h"

namespace cascadekv::vulkan {

/// Every device can run a workgroup of this size.
inline constexpr int32_t kPortableThreads = 128;

/// The specialization constants, which the shaders explain. A shader ignores those that it does not declare.
struct Specialization {
  int32_t threads = kPortableThreads;
  int32_t input_type = 0;
  int32_t vector_width = 1;
  int32_t rows = 0;
  int32_t padded_dim = 0;
  int32_t qk_dim = 0;
  int32_t v_dim = 0;
  int32_t step_keys = 0;
  int32_t m = 0;  ///< Not 0 for a shader that uses cooperative matrices.
  int32_t n = 0;
  int32_t k = 0;
  int32_t has_cap_or_mask = 0;
  int32_t is_software = 0;
  int32_t keeps_half_subnormals = 0;  ///< Pipelines sets it for the device.
  int32_t parked_dim = 0;
  int32_t is_invariant = 0;

  auto operator<=>(const Specialization&) const = default;
};

/// Which part of a larger job one dispatch is.
struct PushConstants {
  uint32_t first_group = 0;
  int32_t pass = 0;
};

/// All shaders have one layout: the push constants, and their arguments in a buffer.
class Pipelines {
 public:
  Pipelines(const PhysicalDevice& physical, const Driver& driver);

  [[nodiscard]] VkDescriptorType arguments_type() const;
  [[nodiscard]] VkDescriptorSetLayout set_layout() const { return set_layout_; }
  [[nodiscard]] VkPipelineLayout layout() const { return layout_; }
  VkPipeline get(Shader shader, const Specialization& constants);

 private:
  [[nodiscard]] VkPipeline compile(Spirv code, Specialization constants) const;

  const PhysicalDevice& physical_;
  const Driver& driver_;
  VkDescriptorSetLayout set_layout_ = VK_NULL_HANDLE;
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  std::mutex mutex_;
  std::map<Shader, std::map<Specialization, VkPipeline>> compiled_;
};

}  // namespace cascadekv::vulkan
