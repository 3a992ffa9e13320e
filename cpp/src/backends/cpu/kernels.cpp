#include "backends/cpu/kernels.h"

#include <cstdlib>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cpu {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) usable.push_back(&avx512_kernels());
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
  const char* forced = std::getenv("CASCADEKV_CPU_KERNELS");
  if (forced == nullptr || *forced == '\0') return *usable.front();
  std::string names;
  for (const Kernels* kernels : usable) {
    if (kernels->name == forced) return *kernels;
    names += text(names.empty() ? "" : " or ", kernels->name);
  }
  throw DeviceError(text("CASCADEKV_CPU_KERNELS is '", forced, "', but this processor runs ", names));
}

}  // namespace cascadekv::cpu
