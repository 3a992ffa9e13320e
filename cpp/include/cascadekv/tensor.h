// Non-owning views of arrays.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "cascadekv/device.h"

namespace cascadekv {

/// Data is one of the first three. A cache may also be float8, and the others serve masks and indices.
enum class DType : std::uint8_t { float16, bfloat16, float32, boolean, int32, int64, float8_e4m3fn };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::float8_e4m3fn: return 1;
    case DType::float16:
    case DType::bfloat16: return 2;
    case DType::int64: return 8;
    default: return 4;
  }
}

/// Whether queries, results and states can have the type.
constexpr bool is_floating(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32;
}

std::string_view name_of(DType dtype);

/// Strides count elements and may be anything, except that the last axis must be contiguous.
struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device{};
  bool read_only = false;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  static Tensor contiguous(void* data, DType dtype, std::span<const std::int64_t> shape, Device device = {});
  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = {}) {
    return contiguous(data, dtype, std::span(shape.begin(), shape.size()), device);
  }

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] bool is_contiguous() const;
  /// Indices [begin, end) of one axis.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end) const;
  bool operator==(const Tensor&) const = default;
};

enum class LseBase : std::uint8_t { e, two };

/// The normalized output [rows, heads, dim] and the float32 log-sum-exp of the scores [rows, heads].
/// (0, -inf) is the empty state: the result over no key, and the identity of every merge.
struct State {
  Tensor out;
  Tensor lse;
};

}  // namespace cascadekv
