// What a physical device offers, and how it is opened.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/vulkan/loader.h"
#include "backends/vulkan/shaders.h"

namespace cascadekv::vulkan {

/// Cooperative matrices that multiply [m, k] by [k, n] in 16 bits and add in float32.
struct MatrixShape {
  int m;
  int n;
  int k;
  int lanes;                ///< The subgroup size to run them with.
  bool must_request_lanes;  ///< The device has other subgroup sizes too, so a pipeline must ask for this one.
  bool has_bfloat16;
  bool has_one_rounding;  ///< A shader must round floats of all widths in the same way.
  int min_n;              ///< The smallest n of the usable shapes that have this m and k.
};

/// Vulkan does not report a device's speed, so these are typical of its type.
struct DeviceTraits {
  double slowdown;  ///< How many times as long one core takes as a discrete GPU's.
  double bytes_per_ns_per_core;
  /// Keys in one pass of the cooperative shader. Tensor cores may truncate their sums, which limits even a
  /// fast GPU.
  std::int32_t cooperative_pass_keys;
};

inline constexpr DeviceTraits kDiscreteGpu{1, 20, 32768};
inline constexpr DeviceTraits kIntegratedGpu{3, 6, 8192};
inline constexpr DeviceTraits kSoftwareDriver{100, 0.5, 1024};

/// Every device has this much for a workgroup.
inline constexpr uint32_t kPortableSharedBytes = 16384;

struct PhysicalDevice {
  VkPhysicalDevice handle = nullptr;
  std::string name;
  std::string missing_feature;  ///< Empty unless the device lacks something that the back end needs.
  uint32_t version = 0;         ///< Of Vulkan, as far as the back end uses it.
  Dialect dialect = Dialect::baseline;
  bool has_timeline_semaphores = false;
  bool keeps_half_subnormals = false;  ///< It is known not to flush subnormal float16 values to zero.
  VkPhysicalDeviceType type{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t queue_family = 0;
  int subgroup_size = 0;
  int cores = 0;  ///< Multiprocessors or compute units. A guess, unless an extension reports them.
  uint64_t largest_allocation = 0;
  uint64_t import_alignment = 0;  ///< 0 if it cannot import host memory.
  std::optional<MatrixShape> matrices;

  [[nodiscard]] bool is_software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  [[nodiscard]] bool is_discrete() const { return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU; }
  [[nodiscard]] const DeviceTraits& traits() const;
  [[nodiscard]] double bytes_per_ns() const { return traits().bytes_per_ns_per_core * cores; }
  [[nodiscard]] std::string description() const;
  /// Makes a logical device with one queue.
  [[nodiscard]] VkDevice open() const;
};

/// Best first.
const std::vector<PhysicalDevice>& physical_devices();

}  // namespace cascadekv::vulkan
