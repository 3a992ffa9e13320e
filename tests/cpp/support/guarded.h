// Arrays with random strides, inside a larger block whose other bytes must never be read or written.
#pragma once

#include "support/random.h"

namespace cascadekv::test {

enum class Spacing : std::uint8_t {
  contiguous,
  aligned,  ///< Axes in any order and direction, with gaps of whole 16-byte chunks, as fast kernels need.
  any,
};

class Guarded {
 public:
  /// A copy of the host tensor `values` on `device`. The bytes around it are NaN in every floating dtype.
  Guarded(const Tensor& values, Device device, Spacing spacing, Random& random);

  [[nodiscard]] const Tensor& view() const { return view_; }
  [[nodiscard]] bool has_intact_guards() const;

 private:
  struct Arrangement {
    Tensor view;  // Without data.
    int64_t offset;
    int64_t elements;
  };

  Guarded(const Tensor& values, Device device, const Arrangement& arrangement);
  static Arrangement arrange(Tensor like, Spacing spacing, Random& random);
  static Tensor view_in(const Tensor& block, const Arrangement& arrangement);
  static Buffer host_block(const Tensor& values, const Arrangement& arrangement);

  Arrangement arrangement_;
  Buffer block_;
  Tensor view_;
};

/// Places the arrays of one call, and checks the guards of them all.
class Stage {
 public:
  Stage(Device device, Random& random);
  Stage(Device device, Random& random, Spacing spacing) : Stage(device, random) { spacing_ = spacing; }

  Tensor place(const Tensor& values) {
    return arrays_.emplace_back(values, device_, spacing_, random_).view();
  }
  State place(const Result& state) { return {place(state.out), place(state.lse)}; }
  /// Some calls on Vulkan get host arrays.
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] bool has_intact_guards() const;

 private:
  Placement placement_;
  Device device_;
  Spacing spacing_;
  Random& random_;
  std::vector<Guarded> arrays_;
};

}  // namespace cascadekv::test
