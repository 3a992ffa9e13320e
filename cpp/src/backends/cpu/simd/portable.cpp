// The vector layer for any processor: four lanes of the compiler's generic vectors.
#include "backends/cpu/simd/kernel_table.h"

namespace cascadekv::cpu {
namespace {

struct Portable {
  static constexpr std::string_view kName = "portable";
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::uint32_t __attribute__((vector_size(16)));

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  template <typename Element>
  static Floats load(const Element* source) {
    return Floats{to_float(source[0]), to_float(source[1]), to_float(source[2]), to_float(source[3])} /
           kLoadDivisor<Element>;
  }

  template <typename Element>
  static void store(Element* target, Floats values) {
    for (int lane = 0; lane < kLanes; ++lane) cpu::store(target + lane, values[lane]);
  }

  static void store_sums(float* target, Floats a, Floats b, Floats c, Floats d) {
    for (const Floats values : {a, b, c, d}) *target++ = (values[0] + values[1]) + (values[2] + values[3]);
  }
};

}  // namespace

const Kernels& portable_kernels() { return KernelTable<Portable>::kKernels; }

}  // namespace cascadekv::cpu
