// The calls that only Linux has. On another system, each does the nearest portable thing.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>

namespace cascadekv::platform {

/// How many cores the process may run on, even if OpenMP has bound the calling thread to one of them.
int process_core_count();
/// The core that runs the calling thread, or -1 if that is unknown.
int current_core();
/// Lets the threads run on all of the process's cores but `core`, unless that is the only one.
void keep_off_core(std::span<std::thread> threads, int core);

/// A futex. Unlike std::atomic::wait, it does not yield before it sleeps.
void wait_while_equal(const std::atomic<std::uint32_t>& value, std::uint32_t old);
void wake_waiters(std::atomic<std::uint32_t>& value);

/// Whether all of these addresses are known to be in private, writable mappings.
bool is_private_and_writable(std::uint64_t begin, std::uint64_t end);

/// Linux saves the AMX tile registers only for a process that has asked, and may refuse.
bool request_amx_permission();

}  // namespace cascadekv::platform
