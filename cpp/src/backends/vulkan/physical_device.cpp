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
constexpr uint32_t kNvidia = 0x10DE;
/// A driver that offers it must have it enabled. Khronos declares it only in the header of provisional
/// extensions.
constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";

using Extensions = std::set<std::string, std::less<>>;

/// Every feature that the back end can use, as one pNext chain.
struct Features {
  Features(uint32_t version, bool has_matrices, bool has_bfloat16) : is_1_2(version >= VK_API_VERSION_1_2) {
    if (is_1_2) {
      chain(core, v11);
      chain(core, v12);
    } else {
      chain(core, address_extension);
    }
    if (has_matrices) {
      chain(core, v13);
      chain(core, matrices);
    }
    if (has_bfloat16) chain(core, bfloat16);
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  [[nodiscard]] VkBool32& addresses() {
    return is_1_2 ? v12.bufferDeviceAddress : address_extension.bufferDeviceAddress;
  }
  [[nodiscard]] auto for_narrow_dialect() { return std::array{&v12.uniformBufferStandardLayout}; }
  [[nodiscard]] auto for_full_dialect() {
    return std::array{&core.features.shaderInt64, &v11.storageBuffer16BitAccess,
                      &v12.storageBuffer8BitAccess};
  }
  [[nodiscard]] auto for_matrices() {
    return std::array{&v12.shaderFloat16, &v12.vulkanMemoryModel, &v13.subgroupSizeControl,
                      &v13.computeFullSubgroups, &matrices.cooperativeMatrix};
  }
  [[nodiscard]] auto for_bfloat16() {
    return std::array{&bfloat16.shaderBFloat16Type, &bfloat16.shaderBFloat16CooperativeMatrix};
  }

  bool is_1_2;
  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceBufferDeviceAddressFeatures address_extension{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_BUFFER_DEVICE_ADDRESS_FEATURES};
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

void set_all(const auto& features) {
  for (VkBool32* feature : features) *feature = VK_TRUE;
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
  const bool has_one_rounding = v12.roundingModeIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  if ((v11.subgroupSupportedOperations & kOperations) != kOperations ||
      v12.shaderRoundingModeRTEFloat16 == VK_FALSE ||
      (has_one_rounding && v12.shaderRoundingModeRTEFloat32 == VK_FALSE) ||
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
    // AMD's waves of 64 halve each lane's share of the sums, which would otherwise spill.
    const int wanted_lanes = v13.maxSubgroupSize >= 64 ? 4 * m : 2 * m;
    const int lanes = std::clamp<int>(wanted_lanes, v13.minSubgroupSize, v13.maxSubgroupSize);
    if (lanes >= std::max(m, n) && lanes <= m * n / 4 &&
        has(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR) &&
        has(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT16_KHR)) {
      const bool has_bfloat16 =
          may_have_bfloat16 && has(VK_COMPONENT_TYPE_BFLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR);
      if (!best) best = MatrixShape{m, n, k, lanes, must_request_lanes, has_bfloat16, has_one_rounding, n};
      if (m == best->m && k == best->k && has_bfloat16 == best->has_bfloat16) best->min_n = n;
    }
  }
  return best;
}

Dialect dialect_of(const PhysicalDevice& physical, Features& features) {
  if (!are_all_set(features.for_narrow_dialect()) ||
      CASCADEKV_PROPERTIES(Vulkan12Properties, VULKAN_1_2_PROPERTIES).shaderSignedZeroInfNanPreserveFloat32 ==
          VK_FALSE) {
    return Dialect::baseline;
  }
  return are_all_set(features.for_full_dialect()) ? Dialect::full : Dialect::narrow;
}

/// Queries the rest of a device. Returns a feature that it lacks, or nothing.
std::string query_features(PhysicalDevice& physical) {
  if (physical.version < VK_API_VERSION_1_1) return "Vulkan 1.1";
  const Extensions extensions = extensions_of(physical);
  if (physical.version < VK_API_VERSION_1_2 &&
      !extensions.contains(VK_KHR_BUFFER_DEVICE_ADDRESS_EXTENSION_NAME)) {
    return VK_KHR_BUFFER_DEVICE_ADDRESS_EXTENSION_NAME;
  }
  const bool is_1_3 = physical.version >= VK_API_VERSION_1_3;
  const bool has_matrices = is_1_3 && extensions.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  Features features(physical.version, has_matrices,
                    has_matrices && extensions.contains(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME));
  instance().vkGetPhysicalDeviceFeatures2(physical.handle, &features.core);
  if (features.addresses() == VK_FALSE) return "bufferDeviceAddress";
  const std::optional<uint32_t> family = compute_queue_family(physical);
  if (!family) return "a compute queue";

  instance().vkGetPhysicalDeviceMemoryProperties(physical.handle, &physical.memory);
  physical.dialect = dialect_of(physical, features);
  physical.has_timeline_semaphores = features.v12.timelineSemaphore == VK_TRUE;
  physical.queue_family = *family;
  physical.subgroup_size =
      static_cast<int>(CASCADEKV_PROPERTIES(SubgroupProperties, SUBGROUP_PROPERTIES).subgroupSize);
  physical.cores = static_cast<int>(std::max(1U, cores_of(physical, extensions)));
  physical.largest_allocation =
      CASCADEKV_PROPERTIES(Maintenance3Properties, MAINTENANCE_3_PROPERTIES).maxMemoryAllocationSize;
  if (is_1_3) {
    physical.largest_allocation =
        std::min(physical.largest_allocation,
                 CASCADEKV_PROPERTIES(Vulkan13Properties, VULKAN_1_3_PROPERTIES).maxBufferSize);
  }
  // The other dialects have no matrices. They store a small element by changing its whole word, which in
  // imported memory may be partly the host's.
  if (physical.dialect != Dialect::full) return {};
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
    PhysicalDevice& physical =
        found.emplace_back(PhysicalDevice{.handle = handle,
                                          .name = properties.deviceName,
                                          .version = properties.apiVersion,
                                          // Nothing in Vulkan says what a device does by default.
                                          .keeps_half_subnormals = properties.vendorID == kNvidia,
                                          .type = properties.deviceType,
                                          .limits = properties.limits});
    if (instance().is_baseline) {
      physical.version = std::min(physical.version, VK_API_VERSION_1_1);
      physical.keeps_half_subnormals = false;
      physical.limits.maxComputeSharedMemorySize = kPortableSharedBytes;
    }
    physical.missing_feature = query_features(physical);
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
  if (dialect != Dialect::full)
    summary += dialect == Dialect::narrow ? ", narrow shaders" : ", baseline shaders";
  if (matrices) summary += text(", ", matrices->m, 'x', matrices->n, 'x', matrices->k, " matrices");
  return is_software() ? summary + ", in software" : summary;
}

VkDevice PhysicalDevice::open() const {
  const bool has_bfloat16 = matrices && matrices->has_bfloat16;
  Features features(version, matrices.has_value(), has_bfloat16);
  std::vector<const char*> extensions;
  features.addresses() = VK_TRUE;
  features.v12.timelineSemaphore = has_timeline_semaphores ? VK_TRUE : VK_FALSE;
  if (dialect >= Dialect::narrow) set_all(features.for_narrow_dialect());
  if (dialect == Dialect::full) set_all(features.for_full_dialect());
  if (!features.is_1_2) extensions.push_back(VK_KHR_BUFFER_DEVICE_ADDRESS_EXTENSION_NAME);
  if (extensions_of(*this).contains(kPortabilitySubset)) extensions.push_back(kPortabilitySubset);
  if (import_alignment != 0) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (matrices) {
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    set_all(features.for_matrices());
  }
  if (has_bfloat16) {
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
    set_all(features.for_bfloat16());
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
