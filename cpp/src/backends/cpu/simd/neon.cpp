// The vector layer for NEON, which every 64-bit Arm processor has.
#include <arm_neon.h>

#include "backends/cpu/simd/kernel_table.h"

namespace cascadekv::cpu {
namespace {

struct Neon {
  static constexpr std::string_view kName = "neon";
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  using Floats = float32x4_t;
  using Ints = uint32x4_t;

  static Floats broadcast(float value) { return vdupq_n_f32(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static Floats load(const float* source) { return vld1q_f32(source); }
  static Floats load(const Float16* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&source->bits)));
  }
  static Floats load(const BFloat16* source) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&source->bits), 16));
  }
  static Floats load(const Float8* source) {
    std::uint32_t bytes = 0;
    std::memcpy(&bytes, source, sizeof(bytes));
    uint16x4_t halves = vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
    float8_to_float16(halves);
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
  }

  static void store(float* target, Floats values) { vst1q_f32(target, values); }
  static void store(Float16* target, Floats values) {
    vst1_u16(&target->bits, vreinterpret_u16_f16(vcvt_f16_f32(values)));
  }
  static void store(BFloat16* target, Floats values) {
    vst1_u16(&target->bits, vmovn_u32(round_to_bfloat16(vreinterpretq_u32_f32(values))));
  }

  static void store_sums(float* target, Floats a, Floats b, Floats c, Floats d) {
    vst1q_f32(target, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
  }
};

}  // namespace

const Kernels& neon_kernels() { return KernelTable<Neon>::kKernels; }

}  // namespace cascadekv::cpu
