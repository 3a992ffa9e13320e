// Devices, streams and the CPU thread count.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cascadekv {

enum class DeviceKind : std::uint8_t { cpu, cuda, vulkan };

struct Device {
  /// As an index: the device that the arrays are on, or else the calling thread's current one.
  static constexpr int kCurrent = -1;

  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  /// Reads "cpu", "cuda[:n]" or "vulkan[:n]".
  static Device parse(std::string_view name);
  [[nodiscard]] std::string name() const;
  bool operator==(const Device&) const = default;
};

/// A cudaStream_t, null being the default stream. The CPU ignores it: its calls return when done.
/// So does Vulkan, where each device has one queue.
struct Stream {
  void* handle = nullptr;
  bool operator==(const Stream&) const = default;
};

/// Where a call runs. The device defaults to that of its tensors. A call that names a Vulkan device, like
/// a plan on one, also takes host tensors, and has finished with them when it returns.
struct Placement {
  std::optional<Device> device{};
  Stream stream{};
};

struct DeviceInfo {
  Device device;
  std::string description;
  std::vector<std::string> capabilities;  ///< The kernel families that it can run, best first.
};

struct MissingBackend {
  std::string name;
  std::string reason;
};

/// The usable devices, the CPU first. Opens the drivers.
std::vector<DeviceInfo> devices();
std::vector<MissingBackend> missing_backends();

/// Blocks until the work queued on `stream` is done.
void synchronize(Device device, Stream stream = {});
/// Makes later work on `later` wait for what is now queued on `earlier`, without blocking the host. A graph
/// cannot wait for work outside it, so this does nothing if only `later` is being captured.
void order_streams(Device device, Stream earlier, Stream later);
/// Whether work on `stream` goes into a CUDA graph.
bool is_capturing(Device device, Stream stream);

/// Threads for CPU calls, the caller's included. The default is the cores that the process may use,
/// within its cgroup quota and OMP_NUM_THREADS.
void set_num_threads(int count);
int get_num_threads();

}  // namespace cascadekv
