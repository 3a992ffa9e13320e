// Loading and storing floats as any of the floating dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "contract/arguments.h"

namespace cascadekv::cuda {

using std::uint32_t;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

template <DType kDType>
using Element = std::conditional_t<kDType == DType::float16, __half,
                                   std::conditional_t<kDType == DType::bfloat16, __nv_bfloat16, float>>;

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

template <DType kDType, int kCount>
__device__ __forceinline__ Vector<Element<kDType>, kCount> load_vector(const void* data, int64_t offset) {
  return *reinterpret_cast<const Vector<Element<kDType>, kCount>*>(static_cast<const Element<kDType>*>(data) +
                                                                   offset);
}

template <int kCount>
__device__ __forceinline__ void load_floats(float (&values)[kCount], const void* data, DType dtype,
                                            int64_t offset) {
  with_dtype(dtype, [&](auto known) {
    const auto stored = load_vector<known(), kCount>(data, offset);
#pragma unroll
    for (int index = 0; index < kCount; ++index) values[index] = static_cast<float>(stored.items[index]);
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
    using Stored = Element<known()>;
    Vector<Stored, kCount> stored;
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      stored.items[index] = static_cast<Stored>(values[index] * factor);
    *reinterpret_cast<Vector<Stored, kCount>*>(static_cast<Stored*>(data) + offset) = stored;
  });
}

/// 2^x to two ulps, with subnormal results flushed to 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace cascadekv::cuda
