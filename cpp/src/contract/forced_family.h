// Each back end lets an environment variable force one of its kernel families, for tests and comparisons.
#pragma once

#include <cstdlib>
#include <string_view>
#include <vector>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv {

/// The family that `variable` names, or the first if it is unset. `hardware` is for the error.
template <typename Family, typename Name = std::identity>
Family forced_or_first(const char* variable, std::string_view hardware, const std::vector<Family>& usable,
                       Name name = {}) {
  const char* forced = std::getenv(variable);
  if (forced == nullptr || *forced == '\0') return usable.front();
  if (const auto named = std::ranges::find(usable, std::string_view(forced), name); named != usable.end()) {
    return *named;
  }
  throw DeviceError(
      text(variable, " is '", forced, "', but the ", hardware, " runs ", alternatives(usable, name)));
}

}  // namespace cascadekv
