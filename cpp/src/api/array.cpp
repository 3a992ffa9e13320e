#include "cascadekv/array.h"

#include <vector>

#include "api/registry.h"
#include "api/strided.h"
#include "cascadekv/errors.h"

namespace cascadekv {
namespace {

/// Brings the whole address range that a device tensor spans into `storage`, and views it there.
Tensor mirror_on_host(const Tensor& tensor, std::vector<char>& storage) {
  const ByteRange range(tensor);
  storage.resize(range.bytes);
  backend_for(tensor.device).copy_to_host(storage.data(), range.begin, range.bytes);
  return range.moved_to(storage.data(), {}, tensor);
}

}  // namespace

Array::Array(std::span<const std::int64_t> shape, DType dtype, Device device)
    : tensor_(Tensor::contiguous(nullptr, dtype, shape, resolve(device))) {
  memory_ = backend_for(tensor_.device).allocate(std::max<size_t>(1, bytes_in(tensor_)));
  tensor_.data = memory_.get();
}

Array Array::view(const Tensor& part) const {
  Array viewed = *this;
  viewed.tensor_ = part;
  if (part.elements() == 0) {
    viewed.tensor_.data = tensor_.data;
    return viewed;
  }
  const ByteRange inner(part);
  const ByteRange outer(tensor_);
  if (part.device != tensor_.device || tensor_.elements() == 0 || inner.begin < outer.begin ||
      inner.end() > outer.end()) {
    throw ValueError("Array::view: part reaches outside the array, expected a view of its tensor");
  }
  return viewed;
}

std::optional<Tensor> Array::on_host() const {
  if (tensor_.device == Device{}) return tensor_;
  Tensor seen = tensor_;
  seen.device = {};
  seen.data = backend_for(tensor_.device).host_address(tensor_.data);
  return seen.data == nullptr ? std::nullopt : std::optional(seen);
}

Array to_device(const Tensor& source, Device device) {
  Array result(std::span(source.shape).first(source.rank), source.dtype, device);
  const Tensor& target = result.tensor();
  if (source.elements() == 0) return result;
  const bool from_host = source.device == Device{};
  const bool to_host = target.device == Device{};
  if (source.is_contiguous() && (from_host || to_host)) {
    const auto copy = from_host ? &Backend::copy : &Backend::copy_to_host;
    (backend_for(from_host ? target.device : source.device).*copy)(target.data, source.data,
                                                                   bytes_in(source));
    return result;
  }
  std::vector<char> mirror;
  std::vector<char> packed(bytes_in(source));
  pack(from_host ? source : mirror_on_host(source, mirror), packed.data());
  backend_for(target.device).copy(target.data, packed.data(), packed.size());
  return result;
}

}  // namespace cascadekv
