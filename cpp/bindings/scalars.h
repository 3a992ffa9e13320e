// Reads the Python arguments of one call that are not arrays. Every message names the call and the argument.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "cascadekv/cascadekv.h"
#include "dlpack.h"

namespace cascadekv::python {

/// A parameter that takes any object, None included, so that the refusal of a wrong one can be worded.
using Any = nb::handle;

class Scalars {
 public:
  explicit Scalars(const char* call) : call_(call) {}

  [[nodiscard]] const char* call() const { return call_; }
  [[nodiscard]] std::string message(std::string_view problem) const;
  [[nodiscard]] std::string unexpected(std::string_view name, Any value, std::string_view expected) const;

  [[nodiscard]] bool flag(const char* name, Any value) const;
  [[nodiscard]] std::int64_t integer(const char* name, Any value) const;
  [[nodiscard]] std::optional<std::int64_t> optional_integer(const char* name, Any value) const;
  [[nodiscard]] double real(const char* name, Any value) const;
  [[nodiscard]] Device device(Any value) const;
  /// `usual` are the dtypes that a message offers. The core refuses the library's others by name.
  [[nodiscard]] DType dtype(const char* name, Any value, std::string_view usual) const;
  [[nodiscard]] Layout layout(Any value) const;
  [[nodiscard]] LseBase lse_base(Any value) const;
  [[nodiscard]] Share share(Any value) const;

 private:
  template <typename Option>
  Option choice(const char* name, Any value,
                std::initializer_list<std::pair<std::string_view, Option>> options) const;

  const char* call_;
};

std::string class_name(Any value);

inline constexpr std::string_view kDataTypes = "float16, bfloat16 or float32";
inline constexpr std::string_view kCacheTypes = "float16, bfloat16, float32 or float8_e4m3fn";

}  // namespace cascadekv::python
