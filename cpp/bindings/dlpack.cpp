#include "dlpack.h"

#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

namespace cascadekv::python {
namespace {

constexpr std::array<std::pair<DType, DLDataTypeCode>, 7> kTypeCodes{
    {{DType::float16, kDLFloat},
     {DType::bfloat16, kDLBfloat},
     {DType::float32, kDLFloat},
     {DType::float8_e4m3fn, kDLFloat8_e4m3fn},
     {DType::boolean, kDLBool},
     {DType::int32, kDLInt},
     {DType::int64, kDLInt}}};

template <typename Managed>
constexpr const char* kCapsuleName =
    std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";

template <typename Managed>
Managed* held_by(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, kCapsuleName<Managed>));
}

template <typename Managed>
nb::object export_as(const Array& array, bool is_copy, bool as_bits) {
  struct Export {
    Array array;
    Tensor tensor;
    Managed managed{};
  };
  auto owner = std::make_unique<Export>(Export{array, exported_tensor(array)});
  Tensor& tensor = owner->tensor;
  DLDataType dtype = to_dlpack(tensor.dtype);
  if (as_bits) dtype.code = kDLUInt;
  Managed& managed = owner->managed;
  managed.dl_tensor = {tensor.data,
                       to_dlpack(tensor.device),
                       tensor.rank,
                       dtype,
                       tensor.shape.data(),
                       tensor.strides.data(),
                       0};
  managed.manager_ctx = owner.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {1, 0};
    managed.flags = is_copy ? DLPACK_FLAG_BITMASK_IS_COPIED : 0;
  }

  // A consumer renames the capsule, and from then on calls the deleter itself.
  PyObject* capsule = PyCapsule_New(&managed, kCapsuleName<Managed>, [](PyObject* self) {
    if (auto* unconsumed = held_by<Managed>(self)) unconsumed->deleter(unconsumed);
  });
  if (capsule == nullptr) throw nb::python_error();
  [[maybe_unused]] const Export* owned_by_capsule = owner.release();
  return nb::steal(capsule);
}

}  // namespace

std::optional<DType> dtype_from(DLDataType dtype) {
  for (const auto& [known, code] : kTypeCodes) {
    if (dtype.code == code && dtype.bits == 8 * size_of(known) && dtype.lanes == 1) return known;
  }
  return std::nullopt;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const auto& [known, code] : kTypeCodes) {
    if (cascadekv::name_of(known) == name) return known;
  }
  return std::nullopt;
}

DLDataType to_dlpack(DType dtype) {
  const auto* entry = std::ranges::find(kTypeCodes, dtype, [](const auto& pair) { return pair.first; });
  return {static_cast<std::uint8_t>(entry->second), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

std::string name_of(DLDataType dtype) {
  const std::string bits = std::to_string(dtype.bits);
  switch (dtype.code) {
    case kDLInt: return "int" + bits;
    case kDLUInt: return "uint" + bits;
    case kDLComplex: return "complex" + bits;
    case kDLFloat: return "float" + bits;
    case kDLFloat8_e5m2: return "float8_e5m2";
    default: return "DLPack type " + std::to_string(dtype.code) + " of " + bits + " bits";
  }
}

DLDevice to_dlpack(Device device) {
  switch (device.kind) {
    case DeviceKind::cuda: return {kDLCUDA, device.index};
    case DeviceKind::vulkan: return {kDLVulkan, device.index};
    default: return {kDLCPU, device.index};
  }
}

Tensor exported_tensor(const Array& array) {
  const Tensor& tensor = array.tensor();
  return tensor.device.kind == DeviceKind::vulkan ? array.on_host().value_or(tensor) : tensor;
}

std::optional<Unwrapped> unwrap(nb::handle capsule) {
  if (const auto* managed = held_by<DLManagedTensorVersioned>(capsule.ptr())) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) return std::nullopt;
    return Unwrapped{managed->dl_tensor, managed->flags};
  }
  if (const auto* managed = held_by<DLManagedTensor>(capsule.ptr())) return Unwrapped{managed->dl_tensor, 0};
  return std::nullopt;
}

const DLPackExchangeAPI* exchange_api(nb::handle type) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool is_usable =
      api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync != nullptr;
  return is_usable ? api : nullptr;
}

Stream current_stream(const DLPackExchangeAPI& api, Device device) {
  Stream stream;
  if (api.current_work_stream(to_dlpack(device).device_type, device.index, &stream.handle) != 0) {
    throw nb::python_error();
  }
  return stream;
}

nb::object export_array(const Array& array, bool is_versioned, bool is_copy, bool as_bits) {
  return is_versioned ? export_as<DLManagedTensorVersioned>(array, is_copy, as_bits)
                      : export_as<DLManagedTensor>(array, is_copy, as_bits);
}

}  // namespace cascadekv::python
