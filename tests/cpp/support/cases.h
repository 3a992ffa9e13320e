// Reads cases.ini.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/arrays.h"

namespace cascadekv::test {

/// A section of the table, or one cell of a matrix, which has a single word for each key.
struct Section {
  struct Entry {
    std::string key;
    std::vector<std::string> words;
  };

  std::string name;
  std::vector<Entry> entries;

  [[nodiscard]] bool has(std::string_view key) const;
  /// These throw if the key is missing.
  [[nodiscard]] const std::vector<std::string>& words(std::string_view key) const;
  [[nodiscard]] const std::string& word(std::string_view key) const { return words(key).at(0); }
  [[nodiscard]] int32_t integer(std::string_view key) const { return std::stoi(word(key)); }
  /// A word such as 32/8.
  [[nodiscard]] std::pair<int32_t, int32_t> pair(std::string_view key) const;
  /// With n*x written out.
  [[nodiscard]] Values numbers(std::string_view key) const;
  [[nodiscard]] DType dtype() const;

  /// A copy in which `key` has one word.
  [[nodiscard]] Section with(std::string_view key, const std::string& word) const;
  /// The product of all the axes. The first changes fastest, which spreads big cells over gtest's shards.
  [[nodiscard]] std::vector<Section> cells() const;
};

const std::vector<Section>& all_sections();
const Section& section(std::string_view name);

}  // namespace cascadekv::test
