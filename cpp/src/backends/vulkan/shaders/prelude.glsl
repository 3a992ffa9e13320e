// What every shader starts with. Memory is reached by 64-bit address, so no binding limits an array's size.

// The build compiles a shader once for each Dialect of shaders.h, with DIALECT set to one of these.
#define BASELINE 0
#define NARROW 1
#define FULL 2

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#if DIALECT == FULL
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#else
#extension GL_EXT_buffer_reference_uvec2 : require
#endif

#if DIALECT == BASELINE
// Vulkan 1.1 lays out only storage buffers as C++ does.
#define ARGUMENTS layout(binding = 0, std430) restrict readonly buffer
#else
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_spirv_intrinsics : require
#define ARGUMENTS layout(binding = 0, std430) uniform
// SignedZeroInfNanPreserve for float32. Without it a compiler may assume that -inf and NaN never arise.
spirv_execution_mode(capabilities = [4466], 4461, 32);
#endif

// The constants are the members of Specialization in pipelines.h.
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int kThreads = 128;
// The dtype of the bulk of the input: the cache, the states or the new tokens.
layout(constant_id = 2) const int kInputType = 0;
// How many elements of that input one aligned load can take: 1, 4 or 8.
layout(constant_id = 3) const int kVectorWidth = 1;
// Whether the device is known not to flush subnormal float16 values to zero.
layout(constant_id = 14) const bool kKeepsHalfSubnormals = false;

layout(push_constant) uniform PushConstants {
  uint first_group;
  int pass;
}
dispatch;

uint group_index() { return dispatch.first_group + gl_WorkGroupID.x; }
int thread_index() { return int(gl_LocalInvocationIndex); }

#define kInfinity uintBitsToFloat(0x7F800000u)
#define kNaN uintBitsToFloat(0x7FC00000u)
const float kLog2E = 1.4426950408889634;

#if DIALECT == BASELINE
// A compiler that assumes finite floats would fold a test of the value, so these test the bits.
bool is_nan(float value) { return (floatBitsToUint(value) & 0x7FFFFFFFu) > 0x7F800000u; }
bool is_infinite(float value) { return (floatBitsToUint(value) & 0x7FFFFFFFu) == 0x7F800000u; }
bool is_plus_infinity(float value) { return floatBitsToUint(value) == 0x7F800000u; }
bool is_minus_infinity(float value) { return floatBitsToUint(value) == 0xFF800000u; }
bvec4 is_minus_infinity(vec4 values) { return equal(floatBitsToUint(values), uvec4(0xFF800000u)); }
bool is_zero(float value) { return value == 0.0 && !is_nan(value); }
#else
bool is_nan(float value) { return isnan(value); }
bool is_infinite(float value) { return isinf(value); }
bool is_plus_infinity(float value) { return value == kInfinity; }
bool is_minus_infinity(float value) { return value == -kInfinity; }
bvec4 is_minus_infinity(vec4 values) { return equal(values, vec4(-kInfinity)); }
bool is_zero(float value) { return value == 0.0; }
#endif

// Vulkan does not say what exp2 makes of NaN, and SwiftShader's gives infinity.
#if DIALECT == FULL
#define exp2_or_nan exp2
#else
float exp2_or_nan(float x) { return is_nan(x) ? x : exp2(x); }
vec4 exp2_or_nan(vec4 x) { return vec4(exp2_or_nan(x.x), exp2_or_nan(x.y), exp2_or_nan(x.z), exp2_or_nan(x.w)); }
#endif

// For counts, which are never negative. Unsigned division is the cheaper.
int quotient(int dividend, int divisor) { return int(uint(dividend) / uint(divisor)); }
int remainder(int dividend, int divisor) { return int(uint(dividend) % uint(divisor)); }

#include "addresses.glsl"
