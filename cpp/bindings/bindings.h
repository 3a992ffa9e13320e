// The parts of the private module cascadekv._core. `make docs` generates _core.pyi from them.
#pragma once

#include <nanobind/ndarray.h>

#include <span>

#include "context.h"

namespace cascadekv::python {

/// A required parameter that lets None through.
constexpr auto required(const char* name) { return nb::arg(name).none(); }
inline auto optional(const char* name) { return nb::arg(name) = nb::none(); }

using Integers = nb::ndarray<const std::int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline std::span<const std::int32_t> span_of(const Integers& integers) {
  return {integers.data(), integers.size()};
}

inline nb::tuple to_tuple(std::span<const std::int64_t> integers) {
  nb::list list;
  for (const std::int64_t integer : integers) list.append(integer);
  return nb::tuple(list);
}

template <typename Integer>
nb::object to_numpy(std::vector<Integer> values) {
  auto owned = std::make_unique<std::vector<Integer>>(std::move(values));
  const nb::capsule owner(owned.get(),
                          [](void* held) noexcept { delete static_cast<std::vector<Integer>*>(held); });
  std::vector<Integer>& kept = *owned.release();
  return nb::cast(nb::ndarray<nb::numpy, Integer>(kept.data(), {kept.size()}, owner));
}

nb::handle performance_warning();

void bind_runtime(nb::module_& module);
void bind_states(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_tree(nb::module_& module);

}  // namespace cascadekv::python
