// Loading and storing floats as any of the floating dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "contract/arguments.h"

namespace cascadekv::cuda {

using std::uint32_t;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

/// After a shuffle, the compiler knows that a branch on the value does not diverge.
__device__ __forceinline__ int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <DType kDType>
using Element = std::conditional_t<
    kDType == DType::float16, __half,
    std::conditional_t<kDType == DType::bfloat16, __nv_bfloat16,
                       std::conditional_t<kDType == DType::float32, float, __nv_fp8_e4m3>>>;

/// Calls action(std::integral_constant<DType, dtype>) for a floating dtype.
#pragma nv_exec_check_disable
template <typename Action>
__host__ __device__ __forceinline__ void with_dtype(DType dtype, Action action) {
  if (dtype == DType::float16) {
    action(std::integral_constant<DType, DType::float16>{});
  } else if (dtype == DType::bfloat16) {
    action(std::integral_constant<DType, DType::bfloat16>{});
  } else {
    action(std::integral_constant<DType, DType::float32>{});
  }
}

/// Two floats rounded into one register, `low` first in memory.
template <DType kDType>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kDType == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

/// Adjacent elements that move in accesses of up to 16 bytes.
template <typename Item, int kCount>
struct alignas(sizeof(Item) * kCount < 16 ? sizeof(Item) * kCount : 16) Vector {
  Item items[kCount];
};

/// A vector as it is stored. 16-bit elements stay paired in their registers until they are used.
template <DType kDType, int kCount>
struct Stored {
  static constexpr bool kIsPaired = kDType != DType::float32 && kCount % 2 == 0;

  std::conditional_t<kIsPaired, Vector<uint32_t, (kCount + 1) / 2>, Vector<Element<kDType>, kCount>> words;

  static __device__ Stored& at(void* data, int64_t offset) {
    return *reinterpret_cast<Stored*>(static_cast<Element<kDType>*>(data) + offset);
  }
  static __device__ Stored load(const void* data, int64_t offset = 0) {
    return at(const_cast<void*>(data), offset);
  }

  static __device__ Stored rounded(const float (&values)[kCount], float factor) {
    Stored stored;
#pragma unroll
    for (int index = 0; index < kCount; index += kIsPaired ? 2 : 1) {
      if constexpr (kIsPaired) {
        stored.words.items[index / 2] = pack_pair<kDType>(values[index] * factor, values[index + 1] * factor);
      } else {
        stored.words.items[index] = static_cast<Element<kDType>>(values[index] * factor);
      }
    }
    return stored;
  }

  __device__ float operator[](int index) const {
    if constexpr (!kIsPaired) {
      return static_cast<float>(words.items[index]);
    } else if constexpr (kDType == DType::float16) {
      return __half2float(__ushort_as_half(words.items[index / 2] >> (index % 2 * 16)));
    } else {
      return __uint_as_float(index % 2 == 0 ? words.items[index / 2] << 16
                                            : words.items[index / 2] & 0xffff0000U);
    }
  }
};

template <int kCount>
__device__ __forceinline__ void load_floats(float (&values)[kCount], const void* data, DType dtype,
                                            int64_t offset) {
  with_dtype(dtype, [&](auto known) {
    const auto stored = Stored<known(), kCount>::load(data, offset);
#pragma unroll
    for (int index = 0; index < kCount; ++index) values[index] = stored[index];
  });
}

__device__ __forceinline__ float load_float(const void* data, DType dtype, int64_t offset) {
  float value[1];
  load_floats(value, data, dtype, offset);
  return value[0];
}

/// Stores factor * values.
template <int kCount>
__device__ __forceinline__ void store_floats(void* data, DType dtype, int64_t offset,
                                             const float (&values)[kCount], float factor) {
  with_dtype(dtype, [&](auto known) {
    using Target = Stored<known(), kCount>;
    Target::at(data, offset) = Target::rounded(values, factor);
  });
}

/// Unlike fminf, it keeps a NaN.
__device__ __forceinline__ float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// 2^x to two ulps, with subnormal results flushed to 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace cascadekv::cuda
