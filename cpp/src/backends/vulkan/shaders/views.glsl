// The views of contract/arguments.h. layout_checks.py holds them to it, and explains the names that differ.

struct RowsView {
  Address data;
  Long batch_stride;
  Long row_stride;
  Long head_stride;
  int batch_rows;
  int dtype_word;
};

int dtype_of(RowsView view) { return view.dtype_word & 0xFF; }

Address address_in(RowsView view, int row, int head) {
  Long offset = times(head, view.head_stride);
  if (view.batch_rows == 0) {
    offset = plus(offset, times(row, view.row_stride));
  } else {
    offset = plus(offset, times(quotient(row, view.batch_rows), view.batch_stride));
    offset = plus(offset, times(remainder(row, view.batch_rows), view.row_stride));
  }
  return advanced(view.data, offset, dtype_of(view));
}

struct PagesView {
  Address data;
  Long page_stride;
  Long slot_stride;
  Long head_stride;
  Long quad_stride;
};

Address address_in(PagesView view, int dtype, Long page, int slot, int head) {
  const Long offset = plus(times(page, view.page_stride), times(slot, view.slot_stride));
  return advanced(view.data, plus(offset, times(head, view.head_stride)), dtype);
}

struct HeadScales {
  Address each;
  int stride;
  float common_;
};

float scale_of(HeadScales scales, int kv_head) {
  if (is_null(scales.each)) return scales.common_;
  return load_float(advanced(unhoisted(scales.each), kv_head * scales.stride, kFloat32), kFloat32);
}

struct IndexView {
  Address data;
  int is_64_bit_word;
  int padding;
};

Long index_at(IndexView view, int index) {
  const Address data = unhoisted(view.data);
  if ((view.is_64_bit_word & 0xFF) == 0) return as_long(int(load_bits(plus(data, times(4, index)), 4)));
  return as_long(Bits64(pointer(plus(data, times(8, index)))).bits);
}

struct Destination {
  RowsView out_;
  RowsView lse;
  RowsView sinks;
  float lse_from_log2;
  int padding;
};
