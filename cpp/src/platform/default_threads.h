// How many threads CPU calls take if set_num_threads is never called.
#pragma once

#include <filesystem>
#include <optional>

namespace cascadekv::platform {

/// The process's cores, but no more than OMP_NUM_THREADS or its cgroup's CPU quota allows.
int default_thread_count();

/// The lowest CPU quota of the process's cgroups (v1 or v2) and their ancestors, in cores, rounded up.
/// Every path, such as /proc/self/cgroup, is looked up under `root`.
std::optional<int> cgroup_core_limit(const std::filesystem::path& root = "/");

}  // namespace cascadekv::platform
