#include "support/cases.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace cascadekv::test {
namespace {

std::vector<Section> read_sections() {
  const char* moved = std::getenv("CASCADEKV_TEST_CASES");
  const std::string path = moved == nullptr ? CASCADEKV_CASES_PATH : moved;
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path + "; set CASCADEKV_TEST_CASES to cases.ini");

  std::vector<Section> sections;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    if (!(words >> word) || word.starts_with('#')) continue;
    if (word.starts_with('[')) {
      sections.push_back({word.substr(1, word.size() - 2), {}});
      continue;
    }
    Section::Entry entry{word, {}};
    if (sections.empty() || !(words >> word) || word != "=") {
      throw std::runtime_error("expected 'key = words' in a section of the case table, got: " + line);
    }
    while (words >> word) entry.words.push_back(word);
    sections.back().entries.push_back(std::move(entry));
  }
  return sections;
}

}  // namespace

bool Section::has(std::string_view key) const {
  return std::ranges::find(entries, key, &Entry::key) != entries.end();
}

const std::vector<std::string>& Section::words(std::string_view key) const {
  const auto entry = std::ranges::find(entries, key, &Entry::key);
  if (entry == entries.end()) throw std::runtime_error("[" + name + "] has no key " + std::string(key));
  return entry->words;
}

std::pair<int32_t, int32_t> Section::pair(std::string_view key) const {
  const std::string& both = word(key);
  return {std::stoi(both), std::stoi(both.substr(both.find('/') + 1))};
}

Values Section::numbers(std::string_view key) const {
  Values values;
  for (const std::string& word : words(key)) {
    const size_t star = word.find('*');
    const bool repeats = star != std::string::npos;
    values.insert(values.end(), repeats ? std::stoi(word) : 1,
                  std::stod(word.substr(repeats ? star + 1 : 0)));
  }
  return values;
}

DType Section::dtype() const {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    if (name_of(dtype) == word("dtype")) return dtype;
  }
  throw std::runtime_error("[" + name + "] has the unknown dtype " + word("dtype"));
}

Section Section::with(std::string_view key, const std::string& word) const {
  Section changed = *this;
  for (Entry& entry : changed.entries) {
    if (entry.key == key) entry.words = {word};
  }
  return changed;
}

std::vector<Section> Section::cells() const {
  std::vector<Section> product{*this};
  for (const Entry& axis : entries) {
    std::vector<Section> finer;
    for (const std::string& word : axis.words) {
      for (const Section& cell : product) finer.push_back(cell.with(axis.key, word));
    }
    product = std::move(finer);
  }
  return product;
}

const std::vector<Section>& all_sections() {
  static const std::vector<Section> sections = read_sections();
  return sections;
}

const Section& section(std::string_view name) {
  const auto found = std::ranges::find(all_sections(), name, &Section::name);
  if (found == all_sections().end()) throw std::runtime_error("the case table lacks " + std::string(name));
  return *found;
}

}  // namespace cascadekv::test
