// Translation between DLPack and the core's types.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "cascadekv/array.h"

namespace cascadekv::python {

namespace nb = nanobind;

std::optional<DType> dtype_from(DLDataType dtype);
std::optional<DType> dtype_named(std::string_view name);
inline std::optional<Device> device_from(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return Device{};
    case kDLCUDA:
    case kDLCUDAManaged: return Device{DeviceKind::cuda, device.device_id};
    default: return std::nullopt;
  }
}
DLDevice to_dlpack(Device device);
DLDataType to_dlpack(DType dtype);
/// For messages about a dtype that the core does not have.
std::string name_of(DLDataType dtype);

/// What a capsule from __dlpack__ holds. The capsule stays unconsumed, so it still owns the tensor.
struct Unwrapped {
  DLTensor tensor;
  std::uint64_t flags;
};
std::optional<Unwrapped> unwrap(nb::handle capsule);

/// The C exchange table of an array type, if it has one that this build understands.
const DLPackExchangeAPI* exchange_api(nb::handle type);
/// The current stream of the framework behind that table.
Stream current_stream(const DLPackExchangeAPI& api, Device device);

/// What DLPack shows of an array: a Vulkan one is host memory, if the host can see it.
Tensor exported_tensor(const Array& array);
/// A capsule that shares the array's memory. `is_copy` tells the consumer that it is the only owner.
/// `as_bits` presents the elements as unsigned integers.
nb::object export_array(const Array& array, bool is_versioned, bool is_copy, bool as_bits);

}  // namespace cascadekv::python
