#include "platform/operating_system.h"

#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cascadekv::platform {
namespace {

int machine_core_count() { return static_cast<int>(std::max(1U, std::thread::hardware_concurrency())); }

}  // namespace

#ifdef __linux__
namespace {

// FUTEX_WAIT_PRIVATE and FUTEX_WAKE_PRIVATE. musl comes without the kernel's headers.
constexpr int kFutexWait = 128;
constexpr int kFutexWake = 129;

bool may_openmp_bind_threads() {
  return std::ranges::any_of(std::array{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"},
                             [](const char* variable) { return std::getenv(variable) != nullptr; });
}

/// Packages bring their own copies, under names such as libgomp-a34b3233.so.1.
std::vector<std::string> loaded_openmp_runtimes() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t /*size*/, void* found) {
    const std::string_view path = library->dlpi_name;
    const std::string_view name = path.substr(path.rfind('/') + 1);
    if (name.starts_with("libgomp") || name.starts_with("libomp") || name.starts_with("libiomp")) {
      static_cast<std::vector<std::string>*>(found)->emplace_back(path);
    }
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

/// The sets of cores that a runtime binds its threads to. It cuts them from the process's original mask.
std::vector<cpu_set_t> openmp_places(const std::string& path) {
  void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (runtime == nullptr) return {};
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(runtime, "omp_get_num_places"));
  const auto count_cores = reinterpret_cast<int (*)(int)>(dlsym(runtime, "omp_get_place_num_procs"));
  const auto list_cores = reinterpret_cast<void (*)(int, int*)>(dlsym(runtime, "omp_get_place_proc_ids"));
  const bool has_places = count_places != nullptr && count_cores != nullptr && list_cores != nullptr;
  std::vector<cpu_set_t> places(has_places ? count_places() : 0);
  for (int place = 0; place < std::ssize(places); ++place) {
    std::vector<int> cores(count_cores(place));
    list_cores(place, cores.data());
    for (const int core : cores) CPU_SET(core, &places[place]);
  }
  dlclose(runtime);
  return places;
}

/// Linux has a mask for each thread and none for the process. The caller's stands for it, unless an OpenMP
/// runtime has bound the main thread to its first place, which later threads inherit.
std::optional<cpu_set_t> process_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return std::nullopt;
  if (!may_openmp_bind_threads()) return cores;
  const cpu_set_t own = cores;
  for (const std::string& runtime : loaded_openmp_runtimes()) {
    const std::vector<cpu_set_t> places = openmp_places(runtime);
    if (places.empty() || !CPU_EQUAL(&own, places.data())) continue;
    for (const cpu_set_t& place : places) CPU_OR(&cores, &cores, &place);
  }
  return cores;
}

void set_cores(std::thread& thread, const cpu_set_t& cores) {
#ifdef __ANDROID__
  sched_setaffinity(pthread_gettid_np(thread.native_handle()), sizeof(cores), &cores);
#else
  pthread_setaffinity_np(thread.native_handle(), sizeof(cores), &cores);
#endif
}

}  // namespace

int process_core_count() {
  const std::optional<cpu_set_t> cores = process_cores();
  return cores ? CPU_COUNT(&*cores) : machine_core_count();
}

int current_core() { return sched_getcpu(); }

void keep_off_core(std::span<std::thread> threads, int core) {
  std::optional<cpu_set_t> cores = process_cores();
  if (!cores) return;
  if (core >= 0 && CPU_COUNT(&*cores) > 1) CPU_CLR(core, &*cores);
  for (std::thread& thread : threads) set_cores(thread, *cores);
}

void wait_while_equal(const std::atomic<std::uint32_t>& value, std::uint32_t old) {
  while (value == old) syscall(SYS_futex, &value, kFutexWait, old, nullptr);
}

void wake_waiters(std::atomic<std::uint32_t>& value) { syscall(SYS_futex, &value, kFutexWake, INT_MAX); }

bool is_private_and_writable(std::uint64_t begin, std::uint64_t end) {
  std::ifstream maps("/proc/self/maps");  // By address, lines such as "7f00-7f80 rw-p ...".
  std::uint64_t low = 0;
  std::uint64_t high = 0;
  char dash = 0;
  std::string permissions;
  while (begin < end && maps >> std::hex >> low >> dash >> high >> permissions) {
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    if (high <= begin) continue;
    if (low > begin || !permissions.starts_with("rw") || !permissions.ends_with('p')) return false;
    begin = high;
  }
  return begin >= end;
}

#else

int process_core_count() { return machine_core_count(); }
int current_core() { return -1; }
void keep_off_core(std::span<std::thread> /*threads*/, int /*core*/) {}
void wait_while_equal(const std::atomic<std::uint32_t>& value, std::uint32_t old) { value.wait(old); }
void wake_waiters(std::atomic<std::uint32_t>& value) { value.notify_all(); }
bool is_private_and_writable(std::uint64_t /*begin*/, std::uint64_t /*end*/) { return false; }

#endif

bool request_amx_permission() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace cascadekv::platform
