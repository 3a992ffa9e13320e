// What the kernels cost one core, in nanoseconds, with the keys in its cache. The planner balances work by
// these.
#pragma once

#include "contract/machine_model.h"
#include "contract/schedule.h"

namespace cascadekv::cpu {

struct Kernels;

/// A kernel's rates. Its two matrix products take the channels in steps.
struct KernelRates {
  double logit_step;  ///< For one row, one key and one step, in both products.
  double softmax;     ///< For one row and one key.
  double key_step;    ///< For loading one step of a key and of its value.
};

inline constexpr KernelRates kStreamingRates{0.4615, 0.52, 0.5};  // Zen 3, dims 64 to 256.
inline constexpr KernelRates kFloat32Rates{0.355, 0.4, 2};        // The same.
inline constexpr KernelRates kAmxBFloat16Rates{0.1, 0.28, 7};     // Emerald Rapids, dim 128.
inline constexpr KernelRates kAmxFloat16Rates{0.3, 0.28, 14};     // The same.
inline constexpr KernelRates kDotProductRates{0.37, 0.28, 9};     // Zen 4, dim 128, scaled to kFloat32Rates.

/// The kernel that a family runs wide tiles on.
struct WideTraits {
  int32_t row_step;      ///< Rows that it computes at a time.
  int32_t channel_step;  ///< Channels in one step.
  KernelRates rates;
};

/// Less work than this is done sooner on one thread than on several, which must first be woken.
inline constexpr double kMinParallelTime = 30'000;

MachineModel machine_model(const Kernels& kernels, const Heads& heads);

/// What a schedule would take one thread, if memory were no limit.
double serial_time(const Schedule& schedule, const MachineModel& model);

}  // namespace cascadekv::cpu
