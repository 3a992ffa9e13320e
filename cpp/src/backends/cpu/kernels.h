// A kernel family: the kernels for one instruction set.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backends/cpu/costs.h"
#include "backends/cpu/elements.h"
#include "backends/cpu/pass_sums.h"
#include "contract/backward.h"
#include "contract/partials.h"

namespace cascadekv::cpu {

/// Tiles of up to this many rows stream their keys, all heads together. Wider ones are matrix products.
inline constexpr int32_t kMaxStreamingRows = 8;
inline constexpr int32_t kMaxTileRows = 256;

/// Everything that the tasks of one run share.
struct Run {
  const AttendArguments& arguments;
  ScheduleView schedule;
  Partials partials;
  PassSums* passes = nullptr;  ///< Only while a long item runs in passes.
  bool is_last_pass = true;
};

using AttendKernel = void (*)(const Run& run, const Task& task);

/// The most keys, or pairs of a query and a head, that one task of a backward pass owns.
inline constexpr int32_t kBackwardTileRows = 128;

/// Everything that the tasks of one backward pass share.
struct BackwardRun {
  const BackwardArguments& arguments;
  std::span<const TreeToken> tokens;
  const float* deltas;  ///< [rows, q_heads]
};

/// Owns the keys [first, first + count) of a KV head, or those queries: query n is head n % group of token n
/// / group.
using BackwardKernel = void (*)(const BackwardRun& run, int32_t kv_head, int64_t first, int32_t count);

struct Kernels {
  std::string_view name;
  int32_t lanes;  ///< Floats in a vector.

  AttendKernel attend_streaming;  ///< Runs the task's item for every head slice, not only the task's own.
  AttendKernel attend_wide;
  WideTraits (*wide_traits)(const Heads& heads);

  /// target[i] += weight * source[i]
  void (*accumulate)(float* target, const void* source, DType dtype, float weight, int32_t count);
  /// target[i] = factor * source[i]
  void (*narrow)(void* target, DType dtype, const float* source, float factor, int32_t count);
  /// target[i] = source[i] / scale
  void (*quantize)(Float8* target, const void* source, DType dtype, float scale, int32_t count);

  BackwardKernel key_gradients;
  BackwardKernel query_gradients;
};

/// The families that this processor can run, best first.
std::vector<const Kernels*> usable_kernels();

/// The best, unless CASCADEKV_CPU_KERNELS names another.
const Kernels& chosen_kernels();

const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();
const Kernels& avx512bf16_kernels();
const Kernels& amx_kernels();
const Kernels& neon_kernels();

}  // namespace cascadekv::cpu
