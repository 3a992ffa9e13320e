#include "backends/cpu/kernels.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "contract/forced_family.h"

namespace cascadekv::cpu {
namespace {

#ifdef __x86_64__
bool has_avx512bf16() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bf16");
}

/// Linux saves the tile registers only for a process that has asked, and may refuse.
bool acquire_amx() {
#ifdef __linux__
  constexpr unsigned kTilesOfBFloat16 = 1U << 22U | 1U << 24U;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesOfBFloat16) == kTilesOfBFloat16 && has_avx512bf16() &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef __x86_64__
  static const bool has_amx = acquire_amx();
  if (has_amx) usable.push_back(&amx_kernels());
  if (__builtin_cpu_supports("avx512bw")) usable.push_back(&avx512_kernels());
  if (has_avx512bf16()) {
    // Only AMD's dot products are known to beat float32, so elsewhere they rank after it.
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
