// The three families of attention kernels: which one serves a plan, and what its work costs.
#pragma once

#include <string_view>
#include <vector>

#include "backends/cuda/launchers.h"
#include "contract/machine_model.h"

namespace cascadekv::cuda {

enum class Family : std::uint8_t { hopper, ampere, general };

std::string_view name_of(Family family);

/// Best first.
std::vector<Family> families_of(const Card& card);

/// The best that takes these heads, but none better than CASCADEKV_CUDA_KERNELS names.
Family choose_family(const Card& card, const Heads& heads);

MachineModel machine_model(Family family, const Card& card, const Heads& heads);

/// The kernel that a run launched. The strings are static.
struct KernelChoice {
  Family family;
  std::string_view variant;
  /// Empty, or why the arrays forced the general kernel in place of the planned family.
  std::string_view fallback_cause;
};

/// Arrays that tensor cores cannot load in place, being misaligned or packed4, go to the general kernel.
KernelChoice attend(Family family, const Run& run, const Queue& queue);

/// The kernels of a backward pass.
struct BackwardChoice {
  Family family = Family::general;
  size_t shape_index = 0;
  BackwardShape shape{};     ///< Of a tensor-core family only.
  bool adds_grad_q = false;  ///< See BackwardRun::grad_q_sums.
  std::string_view fallback_cause{};
};

BackwardChoice choose_backward(const Card& card, const BackwardArguments& arguments);
void backward(const BackwardChoice& choice, const BackwardRun& run, const Queue& queue);

}  // namespace cascadekv::cuda
