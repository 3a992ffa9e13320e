#include "backends/vulkan/physical_device.h"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <thread>
#include <tuple>

#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

constexpr uint32_t kGuessedDiscreteCores = 32;
constexpr uint32_t kGuessedIntegratedCores = 6;

using Extensions = std::set<std::string, std::less<>>;

/// Every feature that the back end can use, as one pNext chain.
struct Features {
  Features(bool has_matrices, bool has_bfloat16) {
    chain(core, v11);
    chain(core, v12);
    if (has_matrices) {
      chain(core, v13);
      chain(core, matrices);
    }
    if (has_bfloat16) chain(core, bfloat16);
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  [[nodiscard]] auto required() {
    return std::array{std::pair{"shaderInt64", &core.features.shaderInt64},
                      std::pair{"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
                      std::pair{"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
                      std::pair{"bufferDeviceAddress", &v12.bufferDeviceAddress},
                      std::pair{"scalarBlockLayout", &v12.scalarBlockLayout},
                      std::pair{"timelineSemaphore", &v12.timelineSemaphore}};
  }
  [[nodiscard]] auto for_matrices() {
    return std::array{&v12.shaderFloat16, &v12.vulkanMemoryModel, &v13.subgroupSizeControl,
                      &v13.computeFullSubgroups, &matrices.cooperativeMatrix};
  }
  [[nodiscard]] auto for_bfloat16() {
    return std::array{&bfloat16.shaderBFloat16Type, &bfloat16.shaderBFloat16CooperativeMatrix};
  }

  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
};

bool are_all_set(const auto& features) {
  return std::ranges::all_of(features, [](const VkBool32* feature) { return *feature == VK_TRUE; });
}

template <typename Properties, VkStructureType kType>
Properties properties_of(const PhysicalDevice& physical) {
  Properties wanted{kType};
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &wanted};
  instance().vkGetPhysicalDeviceProperties2(physical.handle, &head);
  return wanted;
}

#define CASCADEKV_PROPERTIES(Name, NAME) \
  properties_of<VkPhysicalDevice##Name, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##NAME>(physical)

Extensions extensions_of(const PhysicalDevice& physical) {
  Extensions names;
  const auto list =
      std::bind_front(instance().vkEnumerateDeviceExtensionProperties, physical.handle, nullptr);
  for (const auto& extension : enumerate<VkExtensionProperties>(list)) names.emplace(extension.extensionName);
  return names;
}

std::optional<uint32_t> compute_queue_family(const PhysicalDevice& physical) {
  const auto families = enumerate<VkQueueFamilyProperties>(
      std::bind_front(instance().vkGetPhysicalDeviceQueueFamilyProperties, physical.handle));
  // A family without graphics comes first, because its work does not delay the display.
  for (const VkQueueFlags unwanted : {VkQueueFlags{VK_QUEUE_GRAPHICS_BIT}, VkQueueFlags{0}}) {
    for (uint32_t index = 0; index < families.size(); ++index) {
      if ((families[index].queueFlags & (VK_QUEUE_COMPUTE_BIT | unwanted)) == VK_QUEUE_COMPUTE_BIT)
        return index;
    }
  }
  return std::nullopt;
}

uint32_t cores_of(const PhysicalDevice& physical, const Extensions& extensions) {
  if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return CASCADEKV_PROPERTIES(ShaderSMBuiltinsPropertiesNV, SHADER_SM_BUILTINS_PROPERTIES_NV).shaderSMCount;
  }
  if (extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME)) {
    const auto amd = CASCADEKV_PROPERTIES(ShaderCorePropertiesAMD, SHADER_CORE_PROPERTIES_AMD);
    return amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray;
  }
  if (extensions.contains(VK_ARM_SHADER_CORE_BUILTINS_EXTENSION_NAME)) {
    return CASCADEKV_PROPERTIES(ShaderCoreBuiltinsPropertiesARM, SHADER_CORE_BUILTINS_PROPERTIES_ARM)
        .shaderCoreCount;
  }
  if (physical.is_software()) return std::thread::hardware_concurrency();
  return physical.is_discrete() ? kGuessedDiscreteCores : kGuessedIntegratedCores;
}

/// The largest shape that the shader can use: each lane of a subgroup must get a multiple of four elements of
/// one row.
std::optional<MatrixShape> matrices_of(const PhysicalDevice& physical, bool may_have_bfloat16) {
  const auto v11 = CASCADEKV_PROPERTIES(Vulkan11Properties, VULKAN_1_1_PROPERTIES);
  const auto v12 = CASCADEKV_PROPERTIES(Vulkan12Properties, VULKAN_1_2_PROPERTIES);
  const auto v13 = CASCADEKV_PROPERTIES(Vulkan13Properties, VULKAN_1_3_PROPERTIES);
  constexpr VkSubgroupFeatureFlags kOperations =
      VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  const bool must_request_lanes = v13.minSubgroupSize != v13.maxSubgroupSize;
  if ((v11.subgroupSupportedOperations & kOperations) != kOperations ||
      v12.shaderRoundingModeRTEFloat16 == VK_FALSE ||
      v12.roundingModeIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE ||
      (must_request_lanes && (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0)) {
    return std::nullopt;
  }

  const auto shapes = enumerate<VkCooperativeMatrixPropertiesKHR>(
      std::bind_front(instance().vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR, physical.handle),
      {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
  std::optional<MatrixShape> best;
  for (const auto& [m, n, k] : {std::array{16, 16, 16}, {16, 8, 16}, {8, 16, 16}, {8, 8, 16}, {8, 8, 8}}) {
    const auto has = [&, size = std::tuple(m, n, k)](VkComponentTypeKHR operands, VkComponentTypeKHR sums) {
      return std::ranges::any_of(shapes, [&](const VkCooperativeMatrixPropertiesKHR& shape) {
        return std::tuple<int, int, int>(shape.MSize, shape.NSize, shape.KSize) == size &&
               shape.scope == VK_SCOPE_SUBGROUP_KHR && shape.AType == operands && shape.BType == operands &&
               shape.CType == sums && shape.ResultType == sums;
      });
    };
    const int lanes = std::clamp<int>(2 * m, v13.minSubgroupSize, v13.maxSubgroupSize);
    if (lanes >= std::max(m, n) && lanes <= m * n / 4 &&
        has(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR) &&
        has(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT16_KHR)) {
      const bool has_bfloat16 =
          may_have_bfloat16 && has(VK_COMPONENT_TYPE_BFLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR);
      if (!best) best = MatrixShape{m, n, k, lanes, must_request_lanes, has_bfloat16, n};
      if (m == best->m && k == best->k && has_bfloat16 == best->has_bfloat16) best->min_n = n;
    }
  }
  return best;
}

/// Queries the rest of a device that has Vulkan 1.2 or newer. Returns a feature that it lacks, or nothing.
std::string query_features(PhysicalDevice& physical, bool is_1_3) {
  const Extensions extensions = extensions_of(physical);
  const bool has_matrices = is_1_3 && extensions.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  Features features(has_matrices, extensions.contains(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME));
  instance().vkGetPhysicalDeviceFeatures2(physical.handle, &features.core);
  for (const auto& [name, feature] : features.required()) {
    if (*feature == VK_FALSE) return name;
  }
  const auto v12 = CASCADEKV_PROPERTIES(Vulkan12Properties, VULKAN_1_2_PROPERTIES);
  if (v12.shaderSignedZeroInfNanPreserveFloat32 == VK_FALSE) return "shaderSignedZeroInfNanPreserveFloat32";
  const std::optional<uint32_t> family = compute_queue_family(physical);
  if (!family) return "a compute queue";

  const auto v11 = CASCADEKV_PROPERTIES(Vulkan11Properties, VULKAN_1_1_PROPERTIES);
  instance().vkGetPhysicalDeviceMemoryProperties(physical.handle, &physical.memory);
  physical.queue_family = *family;
  physical.subgroup_size = static_cast<int>(v11.subgroupSize);
  physical.cores = static_cast<int>(std::max(1U, cores_of(physical, extensions)));
  physical.largest_allocation = v11.maxMemoryAllocationSize;
  if (is_1_3) {
    physical.largest_allocation =
        std::min(physical.largest_allocation,
                 CASCADEKV_PROPERTIES(Vulkan13Properties, VULKAN_1_3_PROPERTIES).maxBufferSize);
  }
  if (extensions.contains(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) {
    physical.import_alignment =
        CASCADEKV_PROPERTIES(ExternalMemoryHostPropertiesEXT, EXTERNAL_MEMORY_HOST_PROPERTIES_EXT)
            .minImportedHostPointerAlignment;
  }
  if (are_all_set(features.for_matrices()))
    physical.matrices = matrices_of(physical, are_all_set(features.for_bfloat16()));
  return {};
}

std::vector<PhysicalDevice> find_physical_devices() {
  std::vector<PhysicalDevice> found;
  for (VkPhysicalDevice handle : enumerate<VkPhysicalDevice>(
           std::bind_front(instance().vkEnumeratePhysicalDevices, instance().handle))) {
    VkPhysicalDeviceProperties properties{};
    instance().vkGetPhysicalDeviceProperties(handle, &properties);
    PhysicalDevice& physical = found.emplace_back(PhysicalDevice{.handle = handle,
                                                                 .name = properties.deviceName,
                                                                 .type = properties.deviceType,
                                                                 .limits = properties.limits});
    physical.missing_feature = properties.apiVersion < VK_API_VERSION_1_2
                                   ? "Vulkan 1.2"
                                   : query_features(physical, properties.apiVersion >= VK_API_VERSION_1_3);
  }
  std::ranges::stable_sort(found, {}, [](const PhysicalDevice& physical) {
    return std::tuple(!physical.missing_feature.empty(), physical.is_software(), !physical.is_discrete());
  });
  return found;
}

}  // namespace

const DeviceTraits& PhysicalDevice::traits() const {
  if (is_software()) return kSoftwareDriver;
  return is_discrete() ? kDiscreteGpu : kIntegratedGpu;
}

std::string PhysicalDevice::description() const {
  std::string summary = text(name, ", subgroups of ", subgroup_size);
  if (matrices) summary += text(", ", matrices->m, 'x', matrices->n, 'x', matrices->k, " matrices");
  return is_software() ? summary + ", in software" : summary;
}

VkDevice PhysicalDevice::open() const {
  const bool has_bfloat16 = matrices && matrices->has_bfloat16;
  Features features(matrices.has_value(), has_bfloat16);
  std::vector<const char*> extensions;
  for (const auto& required : features.required()) *required.second = VK_TRUE;
  if (import_alignment != 0) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (matrices) {
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    for (VkBool32* feature : features.for_matrices()) *feature = VK_TRUE;
  }
  if (has_bfloat16) {
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
    for (VkBool32* feature : features.for_bfloat16()) *feature = VK_TRUE;
  }
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.core,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = nullptr;
  check(instance().vkCreateDevice(handle, &info, nullptr, &device), text("open the ", name));
  return device;
}

const std::vector<PhysicalDevice>& physical_devices() {
  // Never destroyed: at exit, an array may outlive it.
  static const auto& found = *new std::vector<PhysicalDevice>(find_physical_devices());
  return found;
}

}  // namespace cascadekv::vulkan
