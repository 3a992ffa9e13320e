#pragma once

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

}  // namespace cascadekv
