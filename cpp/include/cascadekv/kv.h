// How keys and values are stored, and how new ones are written.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "cascadekv/tensor.h"

namespace cascadekv {

/// A dense cache has the shape of one page, without the `pages` axis.
enum class Layout : std::uint8_t {
  nhd,      ///< [pages, page_size, kv_heads, dim]
  hnd,      ///< [pages, kv_heads, page_size, dim]
  packed4,  ///< Dense only: K [kv_heads, dim / 4, tokens, 4] and V [kv_heads, tokens, dim / 4, 4].
};

/// Host data. Request r holds lengths[r] tokens in the pages indices[indptr[r] : indptr[r + 1]].
/// Entries past a request's length, or wholly behind its window, are never read.
struct PageTable {
  std::span<const std::int32_t> indptr;
  std::span<const std::int32_t> indices;
  std::span<const std::int32_t> lengths;
  std::int64_t page_size = 0;
};

/// One level of an explicit cascade: `requests[i]` consecutive requests use row i of `table`.
struct Level {
  PageTable table;
  std::span<const std::int32_t> requests;
};

/// Host data. The requests' keys lie back to back in K and V that have the shape of one page.
struct Ragged {
  std::span<const std::int32_t> lengths;
};

struct PageCopy {
  std::int32_t source;
  std::int32_t target;
};

/// A float8 cache holds x / scale. A scale is absent (1), a number above 0, or float32 [] or [kv_heads].
using Scale = std::variant<std::monostate, double, Tensor>;

struct CacheScales {
  Scale k{};
  Scale v{};
};

/// Stores k and v [tokens, kv_heads, dim] at `slots` (int32 or int64 [tokens]): page * page_size + offset,
/// or the token index in a dense cache. Slot -1 is skipped. Any other slot outside the cache is a ValueError:
/// from this call if the slots are in host memory, or else from the device's first call after the kernel ran.
/// No slot may repeat. In host memory, one that does is a ValueError too.
/// k and v have the cache's dtype. A float8 cache also takes wider ones, which it scales, rounds and
/// saturates. A latent cache has no v_pages and no v. v_pages may be k_pages shifted along its first axis, as
/// long as no key lands on a value.
void append_kv(const Tensor& k_pages, const std::optional<Tensor>& v_pages, const Tensor& k,
               const std::optional<Tensor>& v, const Tensor& slots, Layout layout = Layout::nhd,
               const Placement& placement = {}, const CacheScales& scales = {});
/// The same with slots in host memory, which are read before the call returns. On CUDA that needs neither an
/// upload nor a wait, and a graph keeps the slots that it captured. Vulkan does not take them.
void append_kv(const Tensor& k_pages, const std::optional<Tensor>& v_pages, const Tensor& k,
               const std::optional<Tensor>& v, std::span<const std::int64_t> slots,
               Layout layout = Layout::nhd, const Placement& placement = {}, const CacheScales& scales = {});

}  // namespace cascadekv
