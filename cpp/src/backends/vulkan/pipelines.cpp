#include "backends/vulkan/pipelines.h"

#include <array>

namespace cascadekv::vulkan {

Pipelines::Pipelines(const Card& card, const Driver& driver) : card_(card), driver_(driver) {
  const VkDescriptorSetLayoutBinding arguments{.descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                               .descriptorCount = 1,
                                               .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo set{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                            .bindingCount = 1,
                                            .pBindings = &arguments};
  check(driver.vkCreateDescriptorSetLayout(driver.device, &set, nullptr, &set_layout_), "create a layout");
  const VkPushConstantRange part{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Part)};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &set_layout_,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &part};
  check(driver.vkCreatePipelineLayout(driver.device, &layout, nullptr, &layout_), "create a layout");
}

VkPipeline Pipelines::get(Shader shader, const Variant& variant) {
  const std::scoped_lock lock(mutex_);
  VkPipeline& pipeline = compiled_[shader][variant];
  if (pipeline == VK_NULL_HANDLE) pipeline = compile(shader(), variant);
  return pipeline;
}

VkPipeline Pipelines::compile(Spirv code, const Variant& variant) const {
  // Constant 0 is the workgroup size, and the members follow from 1.
  std::array<VkSpecializationMapEntry, 1 + sizeof(Variant) / sizeof(int32_t)> entries{};
  for (uint32_t id = 0; id < entries.size(); ++id) {
    entries[id] = {id, static_cast<uint32_t>(sizeof(int32_t) * (id == 0 ? 0 : id - 1)), sizeof(int32_t)};
  }
  const VkSpecializationInfo constants{entries.size(), entries.data(), sizeof(Variant), &variant};
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .pName = "main",
                                             .pSpecializationInfo = &constants},
                                   .layout = layout_};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO};
  if (variant.m != 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    lanes.requiredSubgroupSize = card_.matrices->lanes;
    if (card_.matrices->sets_lanes) chain(info.stage, lanes);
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
