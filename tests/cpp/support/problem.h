// The inputs of one attention call.
#pragma once

#include <optional>

#include "support/oracle.h"

namespace cascadekv::test {

struct Problem {
  Scenario scenario;
  HeadShape heads;
  Buffer q;
  Buffer k;  ///< Pages, in the layout of `options`.
  Buffer v;
  RunOptions options;  ///< Without the next three.
  std::optional<Buffer> mask{};
  std::optional<Buffer> sinks{};
  std::optional<Buffer> alibi_slopes{};

  /// Unit-normal values on the host, with NaN in every slot that no query sees.
  static Problem normal(Scenario scenario, const HeadShape& heads, Random& random,
                        Layout layout = Layout::nhd);

  /// Views the pages as [pages, page_size, kv_heads, dim].
  [[nodiscard]] Tensor as_nhd(const Tensor& pages) const;
  /// Views one slot of the pages as [kv_heads, dim].
  [[nodiscard]] Tensor token(const Tensor& pages, int32_t slot) const;
  [[nodiscard]] RunOptions run_options() const;
  /// Of a problem on the host.
  [[nodiscard]] Oracle oracle() const;

  [[nodiscard]] Problem on(Device device) const;
  /// These three give results on the device that the problem is on.
  [[nodiscard]] Result blank_result(std::optional<DType> dtype = {}) const;
  [[nodiscard]] Result run_paged(std::optional<DType> out_dtype = {}) const;
  /// For a dense_scenario.
  [[nodiscard]] Result run_dense() const;
};

}  // namespace cascadekv::test
