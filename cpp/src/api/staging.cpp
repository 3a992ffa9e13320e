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
  const bool is_new = array == arrays_.end();
  if (is_new) array = arrays_.insert(array, place(host));
  const bool is_copied = array->method == Method::mirrored || array->method == Method::packed;
  if (is_copied && (is_new || (is_written && array->uploaded.empty()))) upload(*array, is_written);
  return array->staged;
}

Staging::HostArray Staging::place(const Tensor& host) const {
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
  if (range.bytes <= bytes)
    return {host, range.moved_to(memory.get(), device_, host), memory, Method::mirrored};
  return {host, Tensor::contiguous(memory.get(), host.dtype, std::span(host.shape).first(host.rank), device_),
          memory, Method::packed};
}

void Staging::upload(HostArray& array, bool is_written) const {
  Backend& backend = backend_for(device_);
  const ByteRange range(array.host);
  if (array.method == Method::mirrored && !is_written) {
    backend.copy(array.memory.get(), range.begin, range.bytes);
    return;
  }
  std::vector<char> bytes(std::min(range.bytes, bytes_in(array.host)));
  if (array.method == Method::mirrored) {
    std::copy_n(range.begin, range.bytes, bytes.data());
  } else {
    pack(array.host, bytes.data());
  }
  backend.copy(array.memory.get(), bytes.data(), bytes.size());
  if (is_written) array.uploaded = std::move(bytes);
}

void Staging::finish() {
  if (arrays_.empty()) return;
  Backend& backend = backend_for(device_);
  for (const HostArray& array : arrays_) {
    if (array.method == Method::imported) backend.synchronize({});
    if (array.uploaded.empty()) continue;
    std::vector<char> result(array.uploaded.size());
    backend.copy_to_host(result.data(), array.memory.get(), result.size());
    if (array.method == Method::mirrored) {
      copy_changes(array.uploaded.data(), result.data(), ByteRange(array.host).begin, result.size());
    } else {
      unpack_changes(array.uploaded.data(), result.data(), array.host);
    }
  }
}

}  // namespace cascadekv
