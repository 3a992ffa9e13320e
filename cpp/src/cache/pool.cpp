#include "cache/pool.h"

#include <exception>

#include "cascadekv/errors.h"

namespace cascadekv::cache {

Pool::Pool(Backend& backend, Device device, std::shared_ptr<Allocator> allocator, int32_t layers,
           const CacheView& format, bool is_latent)
    : backend_(backend),
      device_(device),
      allocator_(std::move(allocator)),
      format_(format),
      arrays_per_layer_(is_latent ? 1 : 2),
      arrays_(arrays_per_layer_ * layers) {
  const auto contiguous = [&](int64_t dim) {
    const int64_t slot_stride = format.kv_heads * dim;
    return PagesView{
        .page_stride = format.page_size * slot_stride, .slot_stride = slot_stride, .head_stride = dim};
  };
  format_.k = contiguous(format.qk_dim);
  format_.v = is_latent ? format_.k : contiguous(format.v_dim);
}

CacheView Pool::layer(int32_t layer) const {
  CacheView view = format_;
  view.k.data = arrays_[arrays_per_layer_ * layer].get();
  view.v.data = arrays_[arrays_per_layer_ * (layer + 1) - 1].get();
  return view;
}

std::vector<std::shared_ptr<void>> Pool::memory(int32_t layer) const {
  const auto first = arrays_.begin() + arrays_per_layer_ * layer;
  return {first, first + arrays_per_layer_};
}

int64_t Pool::page_bytes(size_t array) const {
  return (array % arrays_per_layer_ == 0 ? format_.k : format_.v).page_stride * size_of(format_.dtype);
}

void Pool::move_array(size_t array, int32_t pages, int32_t kept) {
  int64_t bytes = 0;
  if (__builtin_mul_overflow(page_bytes(array), pages, &bytes))
    throw MemoryError("the pool passes 2^63 bytes");
  std::shared_ptr<void> moved;
  if (bytes > 0) moved = allocator_ ? allocator_->allocate(bytes, device_, {}) : backend_.allocate(bytes);
  if (kept > 0) {
    const PageArrays as_one_page{arrays_[array].get(), moved.get(), 0, kept * page_bytes(array)};
    const PageCopy first_to_first{0, 0};
    backend_.copy_pages({{&as_one_page, 1}, {&first_to_first, 1}}, {});
  }
  arrays_[array] = std::move(moved);
}

void Pool::resize(int32_t pages, int32_t kept) {
  const int32_t old_pages = this->pages();
  ++moves_;
  // Whatever fails, every array has at least this many pages.
  format_.pages = std::min(pages, old_pages);
  size_t moved = 0;
  try {
    for (; moved < arrays_.size(); ++moved) move_array(moved, pages, kept);
  } catch (const std::exception&) {
    while (pages > old_pages && moved > 0) move_array(--moved, old_pages, kept);
    throw;
  }
  format_.pages = pages;
}

void Pool::copy(std::span<const PageCopy> copies) {
  std::vector<PageArrays> arrays;
  arrays.reserve(arrays_.size());
  for (size_t array = 0; array < arrays_.size(); ++array) {
    arrays.push_back({arrays_[array].get(), arrays_[array].get(), page_bytes(array), page_bytes(array)});
  }
  backend_.copy_pages({arrays, copies}, {});
}

}  // namespace cascadekv::cache
