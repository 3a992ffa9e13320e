// Runs a test on each device, and on each of a device's kernel families.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "support/cases.h"
#include "support/random.h"

namespace cascadekv::test {

struct Case {
  std::string device;  ///< "cpu", "cuda" or "vulkan".
  std::string family;  ///< Empty leaves the choice to the library.
  std::string label;
  Section cell;

  [[nodiscard]] std::string name() const;
  friend std::ostream& operator<<(std::ostream& stream, const Case& test) { return stream << test.name(); }
};

/// The cells of a matrix on each device. Unless CASCADEKV_TEST_FULL is set, the CPU and a Vulkan driver that
/// runs on it take those that `subset` returns, which may be smaller than they came. An absent device gets
/// one case, to report it.
using Subset = std::optional<Section> (*)(const Section& cell, bool is_emulated);
std::vector<Case> matrix_on_each_device(std::string_view section_name, Subset subset = nullptr);

/// These run under each kernel family of each device.
std::vector<Case> matrix_on_each_family(std::string_view section_name);
std::vector<Case> sections_on_each_family(std::string_view name_prefix);
std::vector<Case> on_each_family();

/// Under CASCADEKV_TEST_SHARD=i/n, whether `number` is i modulo n. Without it, true.
bool is_in_shard(int number);

class DeviceTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static const Section& cell() { return GetParam().cell; }
  /// Whether the device is a software driver, which takes seconds or minutes for each new pipeline.
  [[nodiscard]] static bool is_software();
  /// Whether the oracle can afford every element of a result that takes `flops` to compute.
  [[nodiscard]] bool can_check_all(double flops) const;
  /// Calls `check` with `random` seeded anew each time, until it fails. A failure names the round.
  void in_random_rounds(const std::function<void()>& check);

  Device device;
  Random random{GetParam().label};  ///< Every device gets the same data.

 private:
  std::string forced_variable_;
  std::optional<std::string> previous_value_;
};

}  // namespace cascadekv::test

#define CASCADEKV_INSTANTIATE(prefix, suite, cases)                 \
  INSTANTIATE_TEST_SUITE_P(prefix, suite, testing::ValuesIn(cases), \
                           [](const auto& test) { return test.param.name(); })
