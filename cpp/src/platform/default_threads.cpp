#include "platform/default_threads.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "contract/common.h"
#include "platform/operating_system.h"

namespace cascadekv::platform {
namespace {

using std::filesystem::path;

constexpr int kNoLimit = INT_MAX;

enum class CgroupVersion : std::uint8_t { v1, v2 };

/// A list such as "4,2" is for nested parallel regions, and starts with the outermost.
int openmp_thread_limit() {
  const char* value = std::getenv("OMP_NUM_THREADS");
  int count = 0;
  return value != nullptr && std::istringstream(value) >> count && count > 0 ? count : kNoLimit;
}

bool lists_cpu_controller(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

/// A group may use `quota` microseconds of CPU time in every `period`. No limit is "max" in v2 and -1 in v1.
int limit_of_group(const path& folder, CgroupVersion version) {
  int64_t quota = 0;
  int64_t period = 0;
  if (version == CgroupVersion::v2) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return kNoLimit;
  return static_cast<int>(std::min<int64_t>(ceil_div(quota, period), kNoLimit));
}

/// Lines read "id:controllers:group". v2 has one line, with no controllers.
std::optional<path> own_group(const path& root, CgroupVersion version) {
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group);) {
    if (version == CgroupVersion::v2 ? controllers.empty() : lists_cpu_controller(controllers)) return group;
  }
  return std::nullopt;
}

/// A line of mountinfo reads "id parent device top folder options... - type source type-options". `top` is
/// the group that appears at `folder`, which in a container is often not the root of the hierarchy.
int limit_under_mount(const path& root, const std::string& line) {
  std::istringstream stream(line);
  const std::vector<std::string> fields{std::istream_iterator<std::string>(stream), {}};
  const auto dash = std::ranges::find(fields, "-");
  if (dash - fields.begin() < 5 || fields.end() - dash < 4) return kNoLimit;
  const bool is_v1 = dash[1] == "cgroup" && lists_cpu_controller(dash[3]);
  if (!is_v1 && dash[1] != "cgroup2") return kNoLimit;
  const CgroupVersion version = is_v1 ? CgroupVersion::v1 : CgroupVersion::v2;
  const path below_top = own_group(root, version).value_or("").lexically_relative(fields[3]);
  if (below_top.empty() || *below_top.begin() == "..") return kNoLimit;  // The mount shows other groups.

  path folder = root / path(fields[4]).relative_path();
  int limit = limit_of_group(folder, version);
  for (const path& name : below_top) limit = std::min(limit, limit_of_group(folder /= name, version));
  return limit;
}

}  // namespace

std::optional<int> cgroup_core_limit(const path& root) {
  std::ifstream mounts(root / "proc/self/mountinfo");
  int limit = kNoLimit;
  for (std::string line; std::getline(mounts, line);) limit = std::min(limit, limit_under_mount(root, line));
  return limit == kNoLimit ? std::nullopt : std::optional(limit);
}

int default_thread_count() {
  return std::min({process_core_count(), openmp_thread_limit(), cgroup_core_limit().value_or(kNoLimit)});
}

}  // namespace cascadekv::platform
