// Reads K and V of any layout into the one form that kernels know.
#pragma once

#include "api/call.h"
#include "api/staging.h"
#include "cascadekv/kv.h"

namespace cascadekv {

struct CacheShape {
  Layout layout;
  std::optional<Axis> outer;  ///< The axis of pages or batch entries, if there is one.
  Axis slots;
  int64_t kv_heads = Axis::kAny;
  int64_t qk_dim = Axis::kAny;
  int64_t v_dim = Axis::kAny;
};

/// K, V and their scales, as the caller gave them.
class CacheArgument {
 public:
  /// Checks `k` and `v` against `shape` and each other, and the scales. Without `v`, the view's v_dim is 0.
  CacheArgument(Call& call, Argument k, std::optional<Argument> v, const CacheScales& scales,
                const CacheShape& shape, bool is_written = false);

  /// The sizes and dtype, with no address.
  [[nodiscard]] const CacheView& format() const { return format_; }
  /// If a written V is K shifted along its first axis: V's slot s is K's slot s + slot_shift(). Otherwise 0.
  [[nodiscard]] int64_t slot_shift() const { return slot_shift_; }
  [[nodiscard]] CacheView view(Staging& staging) const;

 private:
  const Tensor& k_;
  const Tensor* v_;
  const CacheScales& scales_;
  Layout layout_;
  bool has_outer_axis_;
  bool is_written_;
  CacheView format_;
  int64_t slot_shift_ = 0;
};

/// Only a float8 cache may have a scale. The values of an array are not read.
void check_scale(Call& call, std::string_view name, const Scale& scale, const CacheView& format);

}  // namespace cascadekv
