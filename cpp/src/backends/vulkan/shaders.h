// The SPIR-V of each file in shaders/, which the build compiles and embeds.
#pragma once

#include <cstdint>
#include <span>

namespace cascadekv::vulkan {

using Spirv = std::span<const std::uint32_t>;
using Shader = Spirv (*)();

namespace shaders {

Spirv append();
Spirv attend_bfloat16();
Spirv attend_float16();
Spirv attend_portable();
Spirv copy_pages();
Spirv merge();
Spirv merge_pair();

}  // namespace shaders
}  // namespace cascadekv::vulkan
