// Wording messages.
#pragma once

#include <algorithm>
#include <functional>
#include <sstream>
#include <string>

namespace cascadekv {

/// Joins the parts of a message.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// "a or b or c", without repeats.
template <typename Options, typename Name = std::identity>
std::string alternatives(const Options& options, Name name = {}) {
  std::string names;
  for (auto option = options.begin(); option != options.end(); ++option) {
    if (std::find(options.begin(), option, *option) != option) continue;
    names += text(names.empty() ? "" : " or ", std::invoke(name, *option));
  }
  return names;
}

}  // namespace cascadekv
