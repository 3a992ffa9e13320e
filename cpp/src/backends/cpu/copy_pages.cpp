#include "backends/cpu/copy_pages.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "backends/cpu/thread_pool.h"

namespace cascadekv::cpu {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;

}  // namespace

// All bytes to copy are numbered by array, then copy, then offset in the page. Tasks take equal ranges of
// that numbering, so many small pages and one huge page both spread evenly over the threads.
void copy_pages(const PageCopyArguments& arguments) {
  std::vector<int64_t> starts{0};  // Of each array, and then the total.
  for (const PageArrays& arrays : arguments.arrays) {
    starts.push_back(starts.back() + arrays.page_bytes * std::ssize(arguments.copies));
  }
  parallel_for(ceil_div(starts.back(), kBytesPerTask), [&](int64_t task) {
    const int64_t end = std::min(starts.back(), (task + 1) * kBytesPerTask);
    for (int64_t position = task * kBytesPerTask; position < end;) {
      const auto index = std::ranges::upper_bound(starts, position) - starts.begin() - 1;
      const PageArrays& arrays = arguments.arrays[index];
      const PageCopy copy = arguments.copies[(position - starts[index]) / arrays.page_bytes];
      const int64_t offset = (position - starts[index]) % arrays.page_bytes;
      const int64_t bytes = std::min(arrays.page_bytes - offset, end - position);
      std::memcpy(static_cast<char*>(arrays.target) + copy.target * arrays.page_stride + offset,
                  static_cast<const char*>(arrays.source) + copy.source * arrays.page_stride + offset, bytes);
      position += bytes;
    }
  });
}

}  // namespace cascadekv::cpu
