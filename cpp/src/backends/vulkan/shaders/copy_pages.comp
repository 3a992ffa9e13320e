// Copies pages. A workgroup moves one chunk of one page of one array, in the widest words that are aligned.
#include "prelude.glsl"
#include "elements.glsl"

struct PageArrays {
  Address source;
  Address target;
  Long page_stride;
  Long page_bytes;
};

struct PageCopy {
  int source;
  int target;
};

ARGUMENTS CopyPagesUniforms {
  Address arrays;
  Address copies;
  uint copy_count;
  uint chunks_per_page;  // Of the array with the largest pages.
  int chunk_bytes;
}
arguments;

layout(buffer_reference, buffer_reference_align = 8) readonly buffer ArraysList { PageArrays at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly buffer CopyList { PageCopy at[]; };

void main() {
  const uint page = group_index() / arguments.chunks_per_page;
  const PageArrays arrays = ArraysList(pointer(arguments.arrays)).at[page / arguments.copy_count];
  const PageCopy copy = CopyList(pointer(arguments.copies)).at[page % arguments.copy_count];
  const Long begin = times(arguments.chunk_bytes, as_long(group_index() % arguments.chunks_per_page));
  if (!is_less(begin, arrays.page_bytes)) return;
  const bool is_last = is_less(arrays.page_bytes, plus(begin, arguments.chunk_bytes));
  const int bytes = is_last ? as_int(arrays.page_bytes) - as_int(begin) : arguments.chunk_bytes;
  const Address source = plus(arrays.source, plus(times(copy.source, arrays.page_stride), begin));
  const Address target = plus(arrays.target, plus(times(copy.target, arrays.page_stride), begin));

  const uint low_bits = low_word(source) | low_word(target) | uint(bytes);
  if (low_bits % 16 == 0) {
    for (int offset = 16 * thread_index(); offset < bytes; offset += 16 * kThreads) {
      Bits128(pointer(plus(target, offset))).bits = Bits128(pointer(plus(source, offset))).bits;
    }
    return;
  }
  const int size = low_bits % 4 == 0 ? 4 : 1;
  for (int offset = size * thread_index(); offset < bytes; offset += size * kThreads) {
    store_bits(plus(target, offset), size, load_bits(plus(source, offset), size));
  }
}
