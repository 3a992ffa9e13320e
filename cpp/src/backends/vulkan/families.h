// The two families of attention shaders, and how each is specialized for a device and a set of heads.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/vulkan/pipelines.h"
#include "contract/arguments.h"
#include "contract/machine_model.h"

namespace cascadekv::vulkan {

/// Best first.
std::vector<std::string> families_of(const PhysicalDevice& physical);

struct Kernel {
  std::string_view family;
  Shader shader;
  /// The most keys that a workgroup takes in one dispatch. A longer task runs in several passes.
  int32_t pass_keys;
  MachineModel model;
  std::vector<Specialization> specializations{};  ///< For each of the model's tile classes.

  /// Completes a specialization with what depends on the arrays and options of a call.
  [[nodiscard]] Specialization specialize(size_t tile_class, const AttendArguments& arguments) const;
};

/// The best family that can run the heads. CASCADEKV_VULKAN_KERNELS=portable rules out the other.
Kernel choose_kernel(const PhysicalDevice& physical, const Heads& heads);

}  // namespace cascadekv::vulkan
