// The parts of the private module cascadekv._core. Its signatures are in _core.pyi.
#pragma once

#include "context.h"

namespace cascadekv::python {

using Any = nb::handle;

template <typename Parameter>
constexpr auto kNullable = nb::arg().none();

/// Binds a function whose parameters all let None through, so that a Context can word the refusal.
template <typename Result, typename... Parameters>
void define(nb::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, function, kNullable<Parameters>...);
}

void bind_runtime(nb::module_& module);
void bind_states(nb::module_& module);
void bind_attention(nb::module_& module);

}  // namespace cascadekv::python
