#include "backends/vulkan/pipelines.h"

#include <array>

namespace cascadekv::vulkan {

Pipelines::Pipelines(const PhysicalDevice& physical, const Driver& driver)
    : physical_(physical), driver_(driver) {
  const VkDescriptorSetLayoutBinding arguments{
      .descriptorType = arguments_type(), .descriptorCount = 1, .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo set{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                            .bindingCount = 1,
                                            .pBindings = &arguments};
  check(driver.vkCreateDescriptorSetLayout(driver.device, &set, nullptr, &set_layout_), "create a layout");
  const VkPushConstantRange push_constants{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(PushConstants)};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &set_layout_,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &push_constants};
  check(driver.vkCreatePipelineLayout(driver.device, &layout, nullptr, &layout_), "create a layout");
}

VkDescriptorType Pipelines::arguments_type() const {
  return physical_.dialect == Dialect::baseline ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC
                                                : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC;
}

VkPipeline Pipelines::get(Shader shader, const Specialization& constants) {
  const std::scoped_lock lock(mutex_);
  VkPipeline& pipeline = compiled_[shader][constants];
  if (pipeline == VK_NULL_HANDLE) pipeline = compile(shader(physical_.dialect), constants);
  return pipeline;
}

VkPipeline Pipelines::compile(Spirv code, Specialization constants) const {
  constants.keeps_half_subnormals = physical_.keeps_half_subnormals ? 1 : 0;
  // Constant 0 is the workgroup size, and the members follow from 1.
  std::array<VkSpecializationMapEntry, 1 + sizeof(Specialization) / sizeof(int32_t)> entries{};
  for (uint32_t id = 0; id < entries.size(); ++id) {
    entries[id] = {id, static_cast<uint32_t>(sizeof(int32_t) * (id == 0 ? 0 : id - 1)), sizeof(int32_t)};
  }
  const VkSpecializationInfo specialization{entries.size(), entries.data(), sizeof(Specialization),
                                            &constants};
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .pName = "main",
                                             .pSpecializationInfo = &specialization},
                                   .layout = layout_};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO};
  if (constants.m != 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    lanes.requiredSubgroupSize = physical_.matrices->lanes;
    if (physical_.matrices->must_request_lanes) chain(info.stage, lanes);
  }

  const VkShaderModuleCreateInfo module{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = code.size_bytes(),
                                        .pCode = code.data()};
  check(driver_.vkCreateShaderModule(driver_.device, &module, nullptr, &info.stage.module), "load a shader");
  VkPipeline pipeline = VK_NULL_HANDLE;
  const VkResult result =
      driver_.vkCreateComputePipelines(driver_.device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline);
  driver_.vkDestroyShaderModule(driver_.device, info.stage.module, nullptr);
  check(result, "compile a shader");
  return pipeline;
}

}  // namespace cascadekv::vulkan
