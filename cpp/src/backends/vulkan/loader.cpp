#include "backends/vulkan/loader.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

std::atomic<bool> forked = false;

/// The loader's names. A Mac may have MoltenVK without a loader.
#ifdef __APPLE__
constexpr std::array kLibraries{"libvulkan.1.dylib", "libMoltenVK.dylib"};
#else
constexpr std::array kLibraries{"libvulkan.so.1", "libvulkan.so"};  // The second is Android's.
#endif

std::string cause_of(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "the device is out of memory";
    case VK_ERROR_TOO_MANY_OBJECTS: return "the driver allows no more allocations";
    case VK_ERROR_DEVICE_LOST: return "the device was lost";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "no driver is installed";
    case VK_ERROR_LAYER_NOT_PRESENT: return "a layer that the environment asks for is not installed";
    default: return text("the driver returned VkResult ", static_cast<int>(result));
  }
}

PFN_vkGetInstanceProcAddr open_library() {
  for (const char* name : kLibraries) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    void* entry = library == nullptr ? nullptr : dlsym(library, "vkGetInstanceProcAddr");
    if (entry != nullptr) return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
  }
  throw DeviceError(text("the Vulkan loader, ", kLibraries[0], ", is not installed"));
}

bool offers_extension(PFN_vkGetInstanceProcAddr find, std::string_view name) {
  const auto list = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  return std::ranges::any_of(enumerate<VkExtensionProperties>(std::bind_front(list, nullptr)),
                             [&](const auto& extension) { return extension.extensionName == name; });
}

bool is_baseline_forced() {
  const char* variable = std::getenv("CASCADEKV_VULKAN_BASELINE");
  const std::string_view value = variable == nullptr ? "" : variable;
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw DeviceError(text("CASCADEKV_VULKAN_BASELINE is '", value, "', expected 0 or 1"));
}

Instance open_instance() {
  const PFN_vkGetInstanceProcAddr find = open_library();
  Instance opened{.is_baseline = is_baseline_forced()};
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
      .pEngineName = "cascadekv",
      .apiVersion = opened.is_baseline ? VK_API_VERSION_1_1 : VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  // Without this, the loader hides drivers that are layered on another API, such as MoltenVK.
  const char* const portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (offers_extension(find, portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  check(create(&info, nullptr, &opened.handle), "start");
#define CASCADEKV_FIND(name) opened.name = reinterpret_cast<PFN_##name>(find(opened.handle, #name))
  CASCADEKV_INSTANCE_FUNCTIONS(CASCADEKV_FIND);
#undef CASCADEKV_FIND
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return opened;
}

}  // namespace

Driver::Driver(VkDevice opened) : device(opened) {
#define CASCADEKV_FIND(name) \
  name = reinterpret_cast<PFN_##name>(instance().vkGetDeviceProcAddr(device, #name))
  CASCADEKV_DEVICE_FUNCTIONS(CASCADEKV_FIND);
#undef CASCADEKV_FIND
  // Only a device that was opened as Vulkan 1.1 has the extension.
  if (const auto extension = instance().vkGetDeviceProcAddr(device, "vkGetBufferDeviceAddressKHR")) {
    vkGetBufferDeviceAddress = reinterpret_cast<PFN_vkGetBufferDeviceAddress>(extension);
  }
}

const Instance& instance() {
  static const Instance opened = open_instance();
  return opened;
}

bool is_forked() { return forked.load(std::memory_order_relaxed); }

void check_not_forked() {
  if (is_forked()) throw DeviceError("Vulkan cannot be used after a fork; start the process with spawn");
}

void check(VkResult result, std::string_view action) {
  if (result >= VK_SUCCESS) return;
  const std::string message = text("Vulkan could not ", action, ": ", cause_of(result));
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
      result == VK_ERROR_TOO_MANY_OBJECTS) {
    throw MemoryError(message);
  }
  throw DeviceError(message);
}

}  // namespace cascadekv::vulkan
