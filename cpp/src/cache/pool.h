// The memory of a cache: K and V pages [pages, page_size, kv_heads, dim] for each layer. It has no policy.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cascadekv/allocator.h"
#include "contract/backend.h"

namespace cascadekv::cache {

/// Its own work goes on the default stream.
class Pool {
 public:
  /// `format` is the view of one layer, without addresses or pages. `allocator` may be null.
  /// A latent pool holds K alone, and V is its leading channels.
  Pool(Backend& backend, Device device, std::shared_ptr<Allocator> allocator, int32_t layers,
       const CacheView& format, bool is_latent);

  [[nodiscard]] int32_t pages() const { return static_cast<int32_t>(format_.pages); }
  [[nodiscard]] const CacheView& format() const { return format_; }
  [[nodiscard]] bool is_latent() const { return arrays_per_layer_ == 1; }
  [[nodiscard]] CacheView layer(int32_t layer) const;
  /// The allocations of a layer's K and V.
  [[nodiscard]] std::vector<std::shared_ptr<void>> memory(int32_t layer) const;
  /// Counts the calls of `resize`, failed ones too.
  [[nodiscard]] int64_t moves() const { return moves_; }

  /// Keeps the contents of the first `kept` pages. It moves one array at a time, so the peak is the larger
  /// pool and one more array. If growing throws, the arrays that had moved go back to their old size.
  void resize(int32_t pages, int32_t kept);
  /// In every layer, with one launch.
  void copy(std::span<const PageCopy> copies);

 private:
  [[nodiscard]] int64_t page_bytes(size_t array) const;
  void move_array(size_t array, int32_t pages, int32_t kept);

  Backend& backend_;
  Device device_;
  std::shared_ptr<Allocator> allocator_;
  CacheView format_;
  int32_t arrays_per_layer_;
  std::vector<std::shared_ptr<void>> arrays_;  // K and V of each layer in turn.
  int64_t moves_ = 0;
};

}  // namespace cascadekv::cache
