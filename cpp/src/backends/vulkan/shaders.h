// The SPIR-V of each file in shaders/, which the build compiles and embeds.
#pragma once

#include <cstdint>
#include <span>

namespace cascadekv::vulkan {

/// What a shader may ask of a device. Each needs all that the one before it does.
enum class Dialect : std::uint8_t {
  baseline,  ///< Vulkan 1.1 and buffer device addresses.
  narrow,    ///< Vulkan 1.2, and float controls that keep infinities and NaN.
  full,      ///< 64-bit integers, and 8-bit and 16-bit storage.
};

using Spirv = std::span<const std::uint32_t>;
using Shader = Spirv (*)(Dialect);

namespace shaders {

Spirv append(Dialect dialect);
Spirv attend_portable(Dialect dialect);
Spirv copy_pages(Dialect dialect);
Spirv merge(Dialect dialect);
Spirv merge_pair(Dialect dialect);

// Cooperative matrices come only in the full dialect.
Spirv attend_bfloat16(Dialect dialect);
Spirv attend_bfloat16_one_rounding(Dialect dialect);
Spirv attend_float16(Dialect dialect);
Spirv attend_float16_one_rounding(Dialect dialect);

}  // namespace shaders
}  // namespace cascadekv::vulkan
