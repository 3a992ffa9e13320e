#include "api/registry.h"

#include <array>
#include <charconv>

#include "backends/cpu/cpu.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

#ifdef CASCADEKV_WITH_CUDA
#include "backends/cuda/cuda_devices.h"
#endif
#ifdef CASCADEKV_WITH_VULKAN
#include "backends/vulkan/vulkan_devices.h"
#endif

namespace cascadekv {
namespace {

constexpr int kMaxThreads = 1024;

/// A kind of device. `count` throws DeviceError if there is none.
struct BackendEntry {
  DeviceKind kind;
  std::string_view name;
  int (*count)();
  int (*current)();
  Backend& (*open)(int index);
};

[[maybe_unused]] int not_built(std::string_view cause) {
  throw DeviceError(text("this build of cascadekv does not include that back end, because ", cause));
}

constexpr std::array kBackends{
    BackendEntry{DeviceKind::cpu, "cpu", [] { return 1; }, [] { return 0; },
                 [](int) -> Backend& { return cpu::open(); }},
#ifdef CASCADEKV_WITH_CUDA
    BackendEntry{DeviceKind::cuda, "cuda", cuda::device_count, cuda::current_device, cuda::open},
#else
    BackendEntry{DeviceKind::cuda, "cuda", [] { return not_built(CASCADEKV_WHY_NO_CUDA); }, nullptr, nullptr},
#endif
#ifdef CASCADEKV_WITH_VULKAN
    BackendEntry{DeviceKind::vulkan, "vulkan", vulkan::device_count, [] { return 0; }, vulkan::open},
#else
    BackendEntry{DeviceKind::vulkan, "vulkan", [] { return not_built(CASCADEKV_WHY_NO_VULKAN); }, nullptr,
                 nullptr},
#endif
};

const BackendEntry& entry_for(Device device) { return kBackends.at(static_cast<size_t>(device.kind)); }

struct DeviceList {
  std::vector<DeviceInfo> usable;
  std::vector<MissingBackend> missing;
};

DeviceList list_devices() {
  DeviceList result;
  const auto attempt = [&](std::string name, auto action) {
    try {
      action();
    } catch (const DeviceError& error) {
      result.missing.push_back({std::move(name), error.what()});
    }
  };
  for (const BackendEntry& entry : kBackends) {
    int count = 0;
    attempt(std::string(entry.name), [&] { count = entry.count(); });
    for (int index = 0; index < count; ++index) {
      attempt(Device{entry.kind, index}.name(), [&] { result.usable.push_back(entry.open(index).info()); });
    }
  }
  return result;
}

}  // namespace

Device Device::parse(std::string_view name) {
  const size_t colon = name.find(':');
  for (const BackendEntry& entry : kBackends) {
    if (name.substr(0, colon) != entry.name) continue;
    if (colon == std::string_view::npos) return {entry.kind, entry.kind == DeviceKind::cpu ? 0 : kCurrent};
    int index = 0;
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, index);
    if (error == std::errc{} && stop == end && index >= 0) return {entry.kind, index};
  }
  throw ValueError(text("device is '", name, "', expected 'cpu', 'cuda[:n]' or 'vulkan[:n]'"));
}

std::string Device::name() const {
  const std::string_view kind = entry_for(*this).name;
  const bool is_plain = index == kCurrent || *this == Device{};
  return is_plain ? std::string(kind) : text(kind, ':', index);
}

Device resolve(Device device) {
  const BackendEntry& entry = entry_for(device);
  int count = 0;
  try {
    count = entry.count();
  } catch (const DeviceError& error) {
    throw DeviceError(text("device ", device.name(), " is not usable: ", error.what()));
  }
  if (device.index == Device::kCurrent) device.index = entry.current();
  if (device.index < 0 || device.index >= count) {
    throw DeviceError(text("device ", device.name(), " does not exist: there are ", count, " of its kind"));
  }
  return device;
}

Backend& backend_for(Device device) { return entry_for(device).open(resolve(device).index); }

std::vector<DeviceInfo> devices() { return list_devices().usable; }

std::vector<MissingBackend> missing_backends() { return list_devices().missing; }

void report_earlier_errors(std::string_view call, Backend& backend) {
  if (const std::optional<int64_t> slot = backend.take_bad_slot()) {
    throw ValueError(text(call, ": an earlier append_kv was given slot ", *slot,
                          ", which is outside its cache, so that token was not stored"));
  }
  if (const std::unique_ptr<std::string> message = backend.deferred_error().take()) {
    throw ValueError(text(call, ": a queued update failed, so its step writes nothing: ", *message));
  }
}

void synchronize(Device device, Stream stream) {
  Backend& backend = backend_for(device);
  backend.synchronize(stream);
  report_earlier_errors("synchronize", backend);
}

bool is_capturing(Device device, Stream stream) {
  return stream != Stream{} && backend_for(device).is_capturing(stream);
}

void order_streams(Device device, Stream earlier, Stream later) {
  if (earlier != later) backend_for(device).order_streams(earlier, later);
}

void set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    throw ValueError(text("set_num_threads: count is ", count, ", expected 1 to ", kMaxThreads));
  }
  cpu::set_thread_count(count);
}

int get_num_threads() { return cpu::thread_count(); }

}  // namespace cascadekv
