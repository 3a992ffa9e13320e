#include "support/device_test.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "contract/text.h"

namespace cascadekv::test {
namespace {

constexpr std::array kDeviceNames{"cpu", "cuda", "vulkan"};

std::optional<std::string> variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

bool runs_everything() { return variable("CASCADEKV_TEST_FULL") == "1"; }

bool is_required(const std::string& device) {
  const std::string list = text(',', variable("CASCADEKV_TEST_REQUIRE").value_or(""), ',');
  return list.find(text(',', device, ',')) != std::string::npos;
}

/// The first usable device of a kind, or null.
const DeviceInfo* find_device(const std::string& name) {
  static const std::vector<DeviceInfo> usable = devices();
  const auto found = std::ranges::find(usable, Device::parse(name).kind,
                                       [](const DeviceInfo& info) { return info.device.kind; });
  return found == usable.end() ? nullptr : &*found;
}

bool is_emulated(const std::string& name) { return find_device(name)->description.ends_with("in software"); }

std::string why_absent(const std::string& device) {
  for (const MissingBackend& missing : missing_backends()) {
    if (missing.name.starts_with(device)) return device + " is absent: " + missing.reason;
  }
  return device + " is absent";
}

/// Names the axes that have a choice of values.
Case case_for(const Section& cell) {
  std::string label;
  for (const Section::Entry& axis : section(cell.name).entries) {
    if (axis.words != cell.words(axis.key)) label += text('_', axis.key, '_', cell.word(axis.key));
  }
  return {{}, {}, label, cell};
}

std::vector<Case> for_each_family(const std::vector<Case>& cases) {
  std::vector<Case> placed;
  for (const char* device : kDeviceNames) {
    const DeviceInfo* info = find_device(device);
    if (info == nullptr) {
      placed.push_back({device, {}, {}, {}});
      continue;
    }
    for (const std::string& family : info->capabilities) {
      for (const Case& test : cases) placed.push_back({device, family, test.label, test.cell});
    }
  }
  return placed;
}

}  // namespace

std::string Case::name() const {
  std::string name;
  for (const char letter : text(device, family.empty() ? "" : "_", family, label)) {
    if (letter == '-') name += "minus";
    name += std::isalnum(static_cast<unsigned char>(letter)) == 0 ? '_' : letter;
  }
  return name;
}

std::vector<Case> matrix_on_each_device(std::string_view section_name, Subset subset) {
  std::vector<Case> cases;
  for (const std::string device : kDeviceNames) {
    if (find_device(device) == nullptr) {
      cases.push_back({device, {}, {}, {}});
      continue;
    }
    const bool is_subset =
        (device == "cpu" || is_emulated(device)) && subset != nullptr && !runs_everything();
    for (const Section& cell : section(section_name).cells()) {
      const std::optional<Section> kept = is_subset ? subset(cell, is_emulated(device)) : cell;
      if (kept) cases.emplace_back(case_for(*kept)).device = device;
    }
  }
  return cases;
}

std::vector<Case> matrix_on_each_family(std::string_view section_name) {
  std::vector<Case> cases;
  for (const Section& cell : section(section_name).cells()) cases.push_back(case_for(cell));
  return for_each_family(cases);
}

std::vector<Case> sections_on_each_family(std::string_view name_prefix) {
  std::vector<Case> cases;
  for (const Section& whole : all_sections()) {
    if (!whole.name.starts_with(name_prefix)) continue;
    cases.push_back({{}, {}, text('_', whole.name.substr(name_prefix.size())), whole});
  }
  return for_each_family(cases);
}

std::vector<Case> on_each_family() { return for_each_family({Case{}}); }

bool is_in_shard(int number) {
  std::istringstream shard(variable("CASCADEKV_TEST_SHARD").value_or("0/1"));
  int index = 0;
  char slash = 0;
  int count = 0;
  if (!(shard >> index >> slash >> count) || !shard.eof() || slash != '/' || index < 0 || index >= count) {
    throw std::invalid_argument("CASCADEKV_TEST_SHARD must be i/n with 0 <= i < n, not " + shard.str());
  }
  return number % count == index;
}

void DeviceTest::SetUp() {
  const Case& test = GetParam();
  const DeviceInfo* info = find_device(test.device);
  if (info == nullptr) {
    ASSERT_FALSE(is_required(test.device)) << why_absent(test.device);
    GTEST_SKIP() << why_absent(test.device);
  }
  device = info->device;
  if (test.family.empty()) return;
  forced_variable_ = text("CASCADEKV_", test.device, "_KERNELS");
  std::ranges::transform(forced_variable_, forced_variable_.begin(),
                         [](char letter) { return std::toupper(letter); });
  previous_value_ = variable(forced_variable_);
  setenv(forced_variable_.c_str(), test.family.c_str(), 1);
}

void DeviceTest::TearDown() {
  if (previous_value_) {
    setenv(forced_variable_.c_str(), previous_value_->c_str(), 1);
  } else if (!forced_variable_.empty()) {
    unsetenv(forced_variable_.c_str());
  }
}

bool DeviceTest::is_software() { return is_emulated(GetParam().device); }

bool DeviceTest::can_check_all(double flops) const { return flops <= (device == kHost ? 5e9 : 4e7); }

void DeviceTest::in_random_rounds(const std::function<void()>& check) {
  const char* usual = is_software() ? "40" : "100";
  const int first = std::stoi(variable("CASCADEKV_TEST_FIRST_ROUND").value_or("0"));
  const int rounds = std::stoi(variable("CASCADEKV_TEST_ROUNDS").value_or(usual));
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  for (int round = first; round < first + rounds && !HasFailure(); ++round) {
    SCOPED_TRACE(text("round ", round));
    random = Random(text(name, round));
    check();
  }
}

}  // namespace cascadekv::test
