#include "backends/cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "contract/forced_family.h"
#include "platform/operating_system.h"

namespace cascadekv::cpu {
namespace {

#ifdef __x86_64__
bool has_avx512bf16() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bf16");
}

bool can_use_amx() {
  constexpr unsigned kAmxBFloat16AndTiles = 1U << 22U | 1U << 24U;  // In EDX of CPUID leaf 7.
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kAmxBFloat16AndTiles) == kAmxBFloat16AndTiles && has_avx512bf16() &&
         platform::request_amx_permission();
}
#endif

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef __x86_64__
  static const bool has_amx = can_use_amx();
  if (has_amx) usable.push_back(&amx_kernels());
  if (__builtin_cpu_supports("avx512bw")) usable.push_back(&avx512_kernels());
  if (has_avx512bf16()) {
    // bfloat16 dot products are known to beat float32 only on AMD, so elsewhere they rank after avx512.
    usable.insert(usable.end() - (__builtin_cpu_is("amd") ? 1 : 0), &avx512bf16_kernels());
  }
  // Every processor with AVX2 also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2_kernels());
#endif
#ifdef __aarch64__
  usable.push_back(&neon_kernels());
#endif
  usable.push_back(&portable_kernels());
  return usable;
}

const Kernels& chosen_kernels() {
  static const std::vector<const Kernels*> usable = usable_kernels();
  return *forced_or_first("CASCADEKV_CPU_KERNELS", "processor", usable, &Kernels::name);
}

}  // namespace cascadekv::cpu
