// The extension's side of the framework adapters. The Python package supplies them when it is imported.
#pragma once

#include <memory>

#include "cascadekv/allocator.h"
#include "dlpack.h"

namespace cascadekv::python {

/// Functions of cascadekv._frameworks, which documents them, and the types that results are made of.
struct Hooks {
  nb::callable framework_for;
  nb::callable lend;
  nb::callable stream_handle;
  nb::callable stream_for;
  nb::callable capturing_stream;
  nb::callable release_cached_memory;
  nb::callable dtype_name;
  nb::callable state;
  nb::callable array_type;
};

Hooks& hooks();

/// For a name that is looked up in every call. It is never freed.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// A type of array, and its adapter.
struct Producer {
  nb::object type;
  nb::object framework;     ///< None if the type is no DLPack array.
  nb::object write_hook{};  ///< The adapter's, which may be None.
  /// DLPack's C exchange table, for torch's plain tensors. Through it a call needs no Python code.
  const DLPackExchangeAPI* exchange = nullptr;

  static Producer of(nb::handle array);
};

/// Reads a torch tensor through `exchange`. Empty if it needs the adapter's checks: it requires grad, is
/// lazily negated, or has no storage.
std::optional<DLTensor> borrow_plain_tensor(const DLPackExchangeAPI& exchange, nb::handle tensor);

/// The caching allocator behind an exchange table. It needs no GIL.
class ExchangeAllocator final : public Allocator {
 public:
  explicit ExchangeAllocator(const DLPackExchangeAPI* exchange) : exchange_(exchange) {}

  std::shared_ptr<void> allocate(std::size_t bytes, Device device, Stream stream) override;

 private:
  const DLPackExchangeAPI* exchange_;
};

}  // namespace cascadekv::python
