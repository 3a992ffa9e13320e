#include "frameworks.h"

#include <array>
#include <cstdint>
#include <string>

#include "cascadekv/errors.h"

namespace cascadekv::python {
namespace {

/// A view of a tensor with no storage has its byte offset as its address. No offset is as large as this.
constexpr std::uintptr_t kPastAnyOffset = std::uintptr_t{1} << 40U;

}  // namespace

Hooks& hooks() {
  static Hooks& instance = *new Hooks;  // Never destroyed: the interpreter ends first.
  return instance;
}

Producer Producer::of(nb::handle array) {
  // The last with an exchange table, and the last without. The GIL guards them.
  static auto& recent = *new std::array<Producer, 2>;
  for (const Producer& known : recent) {
    if (array.type().is(known.type)) return known;
  }
  Producer found{nb::borrow(array.type()), hooks().framework_for(array.type())};
  if (found.framework.is_none()) return found;
  found.write_hook = found.framework.attr("write_hook")();
  if (nb::cast<bool>(found.framework.attr("exchanges_in_c")(found.type)))
    found.exchange = exchange_api(found.type);
  recent.at(found.exchange != nullptr ? 0 : 1) = found;
  return found;
}

std::optional<DLTensor> borrow_plain_tensor(const DLPackExchangeAPI& exchange, nb::handle tensor) {
  static const nb::handle requires_grad = interned("requires_grad");
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle storage_offset = interned("storage_offset");
  if (!nb::getattr(tensor, requires_grad).is(Py_False) || !tensor.attr(is_neg)().is(Py_False))
    return std::nullopt;
  DLTensor borrowed{};
  if (exchange.dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto address = reinterpret_cast<std::uintptr_t>(borrowed.data) + borrowed.byte_offset;
  if (address < kPastAnyOffset &&
      address <= nb::cast<std::uintptr_t>(tensor.attr(storage_offset)()) * borrowed.dtype.bits / 8) {
    return std::nullopt;
  }
  return borrowed;
}

std::shared_ptr<void> ExchangeAllocator::allocate(std::size_t bytes, Device device, Stream stream) {
  auto size = static_cast<std::int64_t>(bytes);
  DLTensor prototype{nullptr, to_dlpack(device), 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  DLManagedTensorVersioned* tensor = nullptr;
  std::string failure;
  const auto note_failure = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) =
        std::string_view(message).substr(0, std::string_view(message).find('\n'));
  };
  if (exchange_->managed_tensor_allocator(&prototype, &tensor, &failure, note_failure) != 0) {
    throw DeviceMemoryError(failure);
  }
  // The framework reuses memory in the order of the stream that was current when it was allocated.
  Stream owner;
  exchange_->current_work_stream(kDLCUDA, device.index, &owner.handle);
  std::shared_ptr<void> memory(tensor->dl_tensor.data, [=](void* /*data*/) {
    try {
      order_streams(device, stream, owner);
      tensor->deleter(tensor);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has failed or is shutting down.
    }
  });
  if (!memory) throw ValueError("torch allocates no real memory in its current mode");
  order_streams(device, owner, stream);
  return memory;
}

}  // namespace cascadekv::python
