#include "scalars.h"

#include <nanobind/stl/string_view.h>

#include "frameworks.h"

namespace cascadekv::python {
namespace {

/// Python's `ascii`. A plain repr or str may hold what UTF-8 cannot encode.
std::string ascii(Any value) {
  const auto escaped = nb::steal<nb::str>(PyObject_ASCII(value.ptr()));
  if (!escaped) throw nb::python_error();
  return escaped.c_str();
}

/// Clears the error of a failed conversion. An interrupt passes.
void clear_conversion_error() {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
}

}  // namespace

std::string Scalars::message(std::string_view problem) const {
  return std::string(call_).append(": ").append(problem);
}

std::string Scalars::unexpected(std::string_view name, Any value, std::string_view expected) const {
  return message(name) + " is " + ascii(value) + ", expected " + std::string(expected);
}

bool Scalars::flag(const char* name, Any value) const {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth >= 0) return truth != 0;
  clear_conversion_error();
  throw TypeError(message(name) + " is a " + class_name(value) + ", expected True or False");
}

std::int64_t Scalars::integer(const char* name, Any value) const {
  const nb::object index = nb::steal(PyBool_Check(value.ptr()) ? nullptr : PyNumber_Index(value.ptr()));
  if (!index) {
    clear_conversion_error();
    throw TypeError(unexpected(name, value, "an integer"));
  }
  std::int64_t result = 0;
  if (!nb::try_cast(index, result)) throw ValueError(unexpected(name, value, "an integer that fits 64 bits"));
  return result;
}

std::optional<std::int64_t> Scalars::optional_integer(const char* name, Any value) const {
  return value.is_none() ? std::nullopt : std::optional(integer(name, value));
}

double Scalars::real(const char* name, Any value) const {
  double result = 0;
  if (!nb::try_cast(value, result)) throw TypeError(unexpected(name, value, "a number"));
  return result;
}

Device Scalars::device(Any value) const {
  if (value.is_none()) throw ValueError(unexpected("device", value, "'cpu', 'cuda[:n]' or 'vulkan[:n]'"));
  const std::string quoted = ascii(nb::str(value));
  try {
    return Device::parse(quoted.substr(1, quoted.size() - 2));
  } catch (const ValueError& error) {
    throw ValueError(message(error.what()));
  }
}

DType Scalars::dtype(const char* name, Any value, std::string_view usual) const {
  const nb::object plain = hooks().dtype_name(value);
  std::string_view given;
  if (nb::try_cast(plain, given)) {
    if (const std::optional<DType> known = dtype_named(given)) return *known;
  }
  throw TypeError(unexpected(name, plain, usual));
}

template <typename Option>
Option Scalars::choice(const char* name, Any value,
                       std::initializer_list<std::pair<std::string_view, Option>> options) const {
  if (std::string_view given; nb::try_cast(value, given)) {
    for (const auto& [word, option] : options) {
      if (word == given) return option;
    }
  }
  std::string words;
  for (const auto& option : options)
    words += (words.empty() ? "'" : " or '") + std::string(option.first) + "'";
  throw ValueError(unexpected(name, value, words));
}

Layout Scalars::layout(Any value) const {
  return choice<Layout>("layout", value,
                        {{"NHD", Layout::nhd}, {"HND", Layout::hnd}, {"packed4", Layout::packed4}});
}

LseBase Scalars::lse_base(Any value) const {
  return choice<LseBase>("lse_base", value, {{"e", LseBase::e}, {"2", LseBase::two}});
}

Share Scalars::share(Any value) const {
  return choice<Share>("share", value,
                       {{"auto", Share::automatic}, {"always", Share::always}, {"off", Share::off}});
}

std::string class_name(Any value) { return nb::str(value.type().attr("__name__")).c_str(); }

}  // namespace cascadekv::python
