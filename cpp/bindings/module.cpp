#include "bindings.h"

namespace cascadekv::python {
namespace {

void bind_errors(nb::module_& module) {
  const nb::exception<DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
  module.attr("PerformanceWarning") = performance_warning();
  device_error.attr("__doc__") = "A device's driver is missing or has failed.";
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    } catch (const ValueError& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const MemoryError& error) {
      PyErr_SetString(PyExc_MemoryError, error.what());
    }
  });
}

}  // namespace

nb::handle performance_warning() {
  static const nb::handle type = PyErr_NewExceptionWithDoc(
      "cascadekv._core.PerformanceWarning", "A call is right, but its arrays forced a much slower kernel.",
      PyExc_RuntimeWarning, nullptr);
  return type;
}

}  // namespace cascadekv::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // torch.compile may keep a plan alive until the process ends.
  module.attr("version") = CASCADEKV_VERSION;
  cascadekv::python::bind_errors(module);
  cascadekv::python::bind_runtime(module);
  cascadekv::python::bind_states(module);
  cascadekv::python::bind_attention(module);
  cascadekv::python::bind_cache(module);
  cascadekv::python::bind_tree(module);
}
