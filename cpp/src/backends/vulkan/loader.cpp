#include "backends/vulkan/loader.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

std::atomic<bool> forked = false;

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

Instance open_instance() {
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) library = dlopen("libvulkan.so", RTLD_NOW | RTLD_LOCAL);  // Android's name.
  void* entry = library == nullptr ? nullptr : dlsym(library, "vkGetInstanceProcAddr");
  if (entry == nullptr) throw DeviceError("the Vulkan loader, libvulkan.so.1, is not installed");
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);

  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "cascadekv",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  Instance opened;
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
