// What a physical device offers, and the opening of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/vulkan/loader.h"

namespace cascadekv::vulkan {

/// Cooperative matrices that multiply [m, k] by [k, n] in 16 bits and add in float32.
struct Matrices {
  int m;
  int n;
  int k;
  int lanes;        ///< The subgroup size to run them with.
  bool sets_lanes;  ///< The device has others too, so a pipeline must ask for that one.
  bool has_bfloat16;
  int least_n;  ///< Of the usable shapes that differ from this one in n alone.
};

struct Card {
  VkPhysicalDevice handle = nullptr;
  std::string name;
  std::string lack;  ///< Something that the back end needs and the card does not have, if there is any.
  VkPhysicalDeviceType type{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t queue_family = 0;
  int subgroup_size = 0;
  int cores = 0;  ///< Multiprocessors or their like. A guess, unless an extension tells.
  uint64_t largest_allocation = 0;
  uint64_t import_alignment = 0;  ///< 0 if it cannot import host memory.
  std::optional<Matrices> matrices;

  [[nodiscard]] bool is_software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  [[nodiscard]] bool is_discrete() const { return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU; }
  /// Vulkan does not tell, so this is typical of the kind of card.
  [[nodiscard]] double bytes_per_ns() const;
  [[nodiscard]] std::string description() const;
  /// Makes a logical device with one queue.
  [[nodiscard]] VkDevice open() const;
};

/// Best first.
const std::vector<Card>& cards();

}  // namespace cascadekv::vulkan
