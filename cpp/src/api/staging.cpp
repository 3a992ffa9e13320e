#include "api/staging.h"

#include <algorithm>
#include <vector>

#include "api/registry.h"
#include "api/strided.h"

namespace cascadekv {
namespace {

/// Importing pins every byte that a view spans, so a view that is nearly all gaps is packed instead.
constexpr size_t kSparsestImport = 16;

}  // namespace

const Tensor& Staging::stage(const Tensor& host, bool is_written) {
  auto array = std::ranges::find(arrays_, host, &HostArray::host);
  if (array == arrays_.end()) array = arrays_.insert(array, upload(host));
  array->is_written |= is_written;
  return array->staged;
}

Staging::HostArray Staging::upload(const Tensor& host) const {
  if (host.elements() == 0) return {host, host, nullptr, Method::empty};
  Backend& backend = backend_for(device_);
  const ByteRange range(host);
  const size_t bytes = bytes_in(host);
  if (range.bytes / kSparsestImport <= bytes) {
    if (std::shared_ptr<void> memory = backend.import_host(range.begin, range.bytes)) {
      return {host, range.moved_to(memory.get(), device_, host), memory, Method::imported};
    }
  }
  // The gaps of a view are not ours to write back, and a broadcast view is smaller than its copy.
  const std::shared_ptr<void> memory = backend.allocate(std::min(range.bytes, bytes));
  if (range.bytes <= bytes) {
    backend.copy(memory.get(), range.begin, range.bytes);
    return {host, range.moved_to(memory.get(), device_, host), memory, Method::mirrored};
  }
  std::vector<char> packed(bytes);
  pack(host, packed.data());
  backend.copy(memory.get(), packed.data(), bytes);
  return {host, Tensor::contiguous(memory.get(), host.dtype, std::span(host.shape).first(host.rank), device_),
          memory, Method::packed};
}

void Staging::finish() {
  if (arrays_.empty()) return;
  Backend& backend = backend_for(device_);
  for (const HostArray& array : arrays_) {
    if (array.method == Method::imported) {
      backend.synchronize({});
    } else if (array.is_written && array.method == Method::mirrored) {
      const ByteRange range(array.host);
      backend.copy_to_host(range.begin, array.memory.get(), range.bytes);
    } else if (array.is_written && array.method == Method::packed) {
      std::vector<char> packed(bytes_in(array.host));
      backend.copy_to_host(packed.data(), array.memory.get(), packed.size());
      unpack(packed.data(), array.host);
    }
  }
}

}  // namespace cascadekv
