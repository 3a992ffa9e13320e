// The kernels for AVX-512.
#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,fma")
#endif

#include "backends/cpu/simd/avx512.h"
#include "backends/cpu/simd/kernel_table.h"

namespace cascadekv::cpu {

const Kernels& avx512_kernels() { return KernelTable<Avx512>::kKernels; }

}  // namespace cascadekv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
