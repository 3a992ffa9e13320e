// The two families of attention shaders, and how each is shaped for a card and a set of heads.
#pragma once

#include <string>
#include <vector>

#include "backends/vulkan/pipelines.h"
#include "contract/arguments.h"
#include "contract/machine_model.h"

namespace cascadekv::vulkan {

/// Best first.
std::vector<std::string> families_of(const Card& card);

struct Kernel {
  std::string_view family;
  Shader shader;
  MachineModel model;
  std::vector<Variant> variants;  ///< For each of the model's tile classes.
  int32_t leg_keys;               ///< The most that a workgroup takes in one dispatch.

  /// Completes a variant with what only the arrays of a call can tell.
  [[nodiscard]] Variant variant_for(size_t tile_class, const AttendArguments& arguments) const;
};

/// The best family that can run the heads, and is no better than CASCADEKV_VULKAN_KERNELS allows.
Kernel choose_kernel(const Card& card, const Heads& heads);

}  // namespace cascadekv::vulkan
