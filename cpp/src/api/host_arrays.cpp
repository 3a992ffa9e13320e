#include "api/host_arrays.h"

#include <algorithm>
#include <vector>

#include "api/registry.h"
#include "api/strided.h"

namespace cascadekv {
namespace {

/// Importing pins all that a view reaches over, so a view that is nearly all gaps is packed instead.
constexpr size_t kSparsestImport = 16;

}  // namespace

const Tensor& HostArrays::place(const Tensor& host, bool is_written) {
  auto guest = std::ranges::find(guests_, host, &Guest::host);
  if (guest == guests_.end()) guest = guests_.insert(guest, admit(host));
  guest->is_written |= is_written;
  return guest->placed;
}

HostArrays::Guest HostArrays::admit(const Tensor& host) const {
  if (host.elements() == 0) return {host, host, nullptr, Way::empty};
  Backend& backend = backend_for(device_);
  const Reach reach(host);
  const size_t bytes = bytes_in(host);
  if (reach.bytes / kSparsestImport <= bytes) {
    if (std::shared_ptr<void> memory = backend.import_host(reach.begin, reach.bytes)) {
      return {host, reach.moved_to(memory.get(), device_, host), memory, Way::imported};
    }
  }
  // The gaps of a view are not ours to write back, and a broadcast one is not worth spelling out.
  const std::shared_ptr<void> memory = backend.allocate(std::min(reach.bytes, bytes));
  if (reach.bytes <= bytes) {
    backend.copy(memory.get(), reach.begin, reach.bytes);
    return {host, reach.moved_to(memory.get(), device_, host), memory, Way::mirrored};
  }
  std::vector<char> packed(bytes);
  pack(host, packed.data());
  backend.copy(memory.get(), packed.data(), bytes);
  return {host, Tensor::contiguous(memory.get(), host.dtype, std::span(host.shape).first(host.rank), device_),
          memory, Way::packed};
}

void HostArrays::finish() {
  Backend& backend = backend_for(device_);
  for (const Guest& guest : guests_) {
    if (guest.way == Way::imported) {
      backend.synchronize({});
    } else if (guest.is_written && guest.way == Way::mirrored) {
      const Reach reach(guest.host);
      backend.copy_to_host(reach.begin, guest.memory.get(), reach.bytes);
    } else if (guest.is_written && guest.way == Way::packed) {
      std::vector<char> packed(bytes_in(guest.host));
      backend.copy_to_host(packed.data(), guest.memory.get(), packed.size());
      unpack(packed.data(), guest.host);
    }
  }
}

}  // namespace cascadekv
