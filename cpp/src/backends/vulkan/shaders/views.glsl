// The views of contract/arguments.h. layout_checks.py holds them to it, and explains the names that differ.

struct RowsView {
  uint64_t data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;
  int batch_rows;
  int dtype_word;
};

int dtype_of(RowsView view) { return view.dtype_word & 0xFF; }

uint64_t address_in(RowsView view, int row, int head) {
  int64_t offset = head * view.head_stride;
  if (view.batch_rows == 0) {
    offset += row * view.row_stride;
  } else {
    offset += quotient(row, view.batch_rows) * view.batch_stride;
    offset += remainder(row, view.batch_rows) * view.row_stride;
  }
  return advanced(view.data, offset, dtype_of(view));
}

struct PagesView {
  uint64_t data;
  int64_t page_stride;
  int64_t slot_stride;
  int64_t head_stride;
  int64_t quad_stride;
};

uint64_t address_in(PagesView view, int dtype, int64_t page, int slot, int head) {
  const int64_t offset = page * view.page_stride + slot * view.slot_stride + head * view.head_stride;
  return advanced(view.data, offset, dtype);
}

struct HeadScales {
  uint64_t each;
  int stride;
  float common_;
};

float scale_of(HeadScales scales, int kv_head) {
  if (scales.each == kNull) return scales.common_;
  return load_float(advanced(unhoisted(scales.each), kv_head * scales.stride, kFloat32), kFloat32);
}

struct IndexView {
  uint64_t data;
  int is_64_bit_word;
  int padding;
};

int64_t index_at(IndexView view, int index) {
  if ((view.is_64_bit_word & 0xFF) == 0) return int(Bits32(unhoisted(view.data) + 4ul * index).bits);
  return int64_t(packUint2x32(Bits64(unhoisted(view.data) + 8ul * index).bits));
}

struct Destination {
  RowsView out_;
  RowsView lse;
  RowsView sinks;
  float lse_from_log2;
  int padding;
};
