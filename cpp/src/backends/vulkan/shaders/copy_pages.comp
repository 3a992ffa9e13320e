// Copies pages. A workgroup moves one chunk of one page of one array, in the widest words that are aligned.
#include "prelude.glsl"
#include "elements.glsl"

struct PageArrays {
  uint64_t source;
  uint64_t target;
  int64_t page_stride;
  int64_t page_bytes;
};

struct PageCopy {
  int source;
  int target;
};

layout(binding = 0, scalar) uniform CopyPagesUniforms {
  uint64_t arrays;
  uint64_t copies;
  uint copy_count;
  uint chunks_per_page;  // Of the array with the largest pages.
  int chunk_bytes;
}
arguments;

layout(buffer_reference, scalar, buffer_reference_align = 8) readonly buffer ArraysList { PageArrays at[]; };
layout(buffer_reference, scalar, buffer_reference_align = 4) readonly buffer CopyList { PageCopy at[]; };

void main() {
  const uint page = group_index() / arguments.chunks_per_page;
  const PageArrays arrays = ArraysList(arguments.arrays).at[page / arguments.copy_count];
  const PageCopy copy = CopyList(arguments.copies).at[page % arguments.copy_count];
  const int64_t begin = int64_t(group_index() % arguments.chunks_per_page) * arguments.chunk_bytes;
  if (begin >= arrays.page_bytes) return;
  const int bytes = int(min(arrays.page_bytes - begin, int64_t(arguments.chunk_bytes)));
  const uint64_t source = arrays.source + uint64_t(copy.source * arrays.page_stride + begin);
  const uint64_t target = arrays.target + uint64_t(copy.target * arrays.page_stride + begin);

  const uint low_bits = uint(source) | uint(target) | uint(bytes);
  if (low_bits % 16 == 0) {
    for (int offset = 16 * thread_index(); offset < bytes; offset += 16 * kThreads) {
      Bits128(target + offset).bits = Bits128(source + offset).bits;
    }
    return;
  }
  const int size = low_bits % 4 == 0 ? 4 : 1;
  for (int offset = size * thread_index(); offset < bytes; offset += size * kThreads) {
    store_bits(target + offset, size, load_bits(source + offset, size));
  }
}
