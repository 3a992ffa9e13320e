#include "support/guarded.h"

#include <algorithm>
#include <cstring>

namespace cascadekv::test {
namespace {

constexpr int kGuardByte = 0xff;
constexpr int64_t kMargin = 256;

Buffer guard_bytes(const Shape& shape, DType dtype) {
  Buffer guards(shape, dtype);
  std::memset(guards.data, kGuardByte, guards.elements() * size_of(dtype));
  return guards;
}

}  // namespace

Guarded::Guarded(const Tensor& values, Device device, Spacing spacing, Random& random)
    : Guarded(values, device, arrange(values, spacing, random)) {}

Guarded::Guarded(const Tensor& values, Device device, const Arrangement& arrangement)
    : arrangement_(arrangement),
      block_(moved_to(host_block(values, arrangement), device)),
      view_(view_in(block_, arrangement)) {}

Guarded::Arrangement Guarded::arrange(Tensor like, Spacing spacing, Random& random) {
  const bool is_contiguous = spacing == Spacing::contiguous;
  const int64_t unit = spacing == Spacing::aligned ? 16 / size_of(like.dtype) : 1;
  const auto gap = [&] { return is_contiguous ? 0 : unit * random.pick({0, 0, 1, 3}); };
  const int outer_axes = std::max(0, like.rank - 1);
  const std::vector<int32_t> shuffled = random.permutation(outer_axes);

  int64_t offset = kMargin + gap();
  int64_t span = like.rank == 0 ? 1 : like.shape[outer_axes];
  like.strides[outer_axes] = 1;
  for (int turn = outer_axes - 1; turn >= 0; --turn) {
    const int axis = is_contiguous ? turn : shuffled[turn];
    const int64_t stride = span + gap();
    const bool is_reversed = !is_contiguous && random.chance(0.1);
    like.strides[axis] = is_reversed ? -stride : stride;
    if (is_reversed) offset += stride * std::max<int64_t>(0, like.shape[axis] - 1);
    span = stride * std::max<int64_t>(1, like.shape[axis]);
  }
  return {like, offset, span + 2 * kMargin};
}

Tensor Guarded::view_in(const Tensor& block, const Arrangement& arrangement) {
  Tensor view = arrangement.view;
  view.data = address(block, {arrangement.offset});
  view.device = block.device;
  return view;
}

Buffer Guarded::host_block(const Tensor& values, const Arrangement& arrangement) {
  Buffer block = guard_bytes({arrangement.elements}, values.dtype);
  assign(view_in(block, arrangement), values);
  return block;
}

bool Guarded::has_intact_guards() const {
  const Buffer block = copy_to(block_, kHost);
  assign(view_in(block, arrangement_), guard_bytes(shape_of(view_), view_.dtype));
  return same_bits(block, guard_bytes({block.elements()}, block.dtype));
}

Stage::Stage(Device device, Random& random)
    : placement_{.device = device},
      device_(random.chance(0.1) && device.kind == DeviceKind::vulkan ? kHost : device),
      spacing_(random.pick({Spacing::contiguous, Spacing::aligned, Spacing::aligned, Spacing::any})),
      random_(random) {}

bool Stage::has_intact_guards() const { return std::ranges::all_of(arrays_, &Guarded::has_intact_guards); }

}  // namespace cascadekv::test
