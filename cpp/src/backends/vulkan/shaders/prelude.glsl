// What every shader starts with. Memory is reached by 64-bit address, so no binding limits an array's size.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve for float32. Without it a compiler may assume that -inf and NaN never arise.
spirv_execution_mode(capabilities = [4466], 4461, 32);

// The constants are the members of Specialization in pipelines.h.
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int kThreads = 128;
// The dtype of the bulk of the input: the cache, the states or the new tokens.
layout(constant_id = 2) const int kInputType = 0;
// How many elements of that input one aligned load can take: 1, 4 or 8.
layout(constant_id = 3) const int kVectorWidth = 1;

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
const uint64_t kNull = 0ul;

// For a load under a condition. lavapipe hoists a load whose address is the same for all threads out of its
// branch, even if none of them takes it. So this adds a 0 that the compiler cannot prove to be uniform.
uint64_t unhoisted(uint64_t address) { return address + uint(thread_index() & (dispatch.pass >> 31)); }

// For counts, which are never negative. Unsigned division is the cheaper.
int quotient(int dividend, int divisor) { return int(uint(dividend) / uint(divisor)); }
int remainder(int dividend, int divisor) { return int(uint(dividend) % uint(divisor)); }
