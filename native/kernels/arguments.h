// The arguments of kernels. Every field is one 8-byte word, in the order that ops/native/arguments.py writes.

enum Format : int64_t { FLOAT32, BFLOAT16, INT8 };

INLINE int64_t bytes_of(Format format) { return format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1; }

INLINE Floats load_as(Format format, const char* row, int64_t i) {
  return format == FLOAT32 ? load(row + 4 * i) : Floats(load_halves(row + 2 * i) << 16);
}

INLINE void store_as(Format format, char* row, int64_t i, Floats x) {
  if (format == FLOAT32) store(row + 4 * i, x);
  else store_halves(row + 2 * i, round_bf16(x) >> 16);
}

// What x would read as after being stored.
INLINE Floats rounded_as(Format format, Floats x) { return format == FLOAT32 ? x : Floats(round_bf16(x)); }

template <class T>
struct RowsOf {
  T* data;
  int64_t count, width, stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};
using Rows = RowsOf<float>;

// Memory that a kernel may use as it likes while it runs.
struct Workspace {
  char* data;
  int64_t bytes;

  template <class T>
  T* take(int64_t count) {
    const int64_t size = round_up(count * int64_t(sizeof(T)), 64);
    if (size > bytes) __builtin_trap();  // the caller's formula for its size is wrong
    data += size, bytes -= size;
    return reinterpret_cast<T*>(data - size);
  }
};

INLINE Workspace thread_scratch(char* scratch) { return {scratch, THREAD_SCRATCH_BYTES}; }

// A strip is 16 output channels. Each 64-byte line of it holds one word a channel: 4 INT8, 2 BF16 or 1 float32
// consecutive inputs. That is the operand of every instruction set's dot product, so one layout serves all.
constexpr int STRIP = 16, LINE = 64;

struct Matrix {
  char* data;     // [groups][strips][lines][16 channels][one word]
  float* scales;  // [groups][strips * 16], for INT8
  int32_t* sums;  // likewise: each channel's sum of weights
  int64_t groups, strips, columns;
  Format storage, precision;  // of the weights, and of the activations that meet them
  int64_t rotation;           // the width of the Hadamard blocks, for INT8

  int64_t lines() const { return columns * bytes_of(storage) / 4; }
  char* strip(int64_t group, int64_t index) const { return data + (group * strips + index) * lines() * LINE; }
  int64_t channel(int64_t group, int64_t strip) const { return (group * strips + strip) * STRIP; }
};

struct Span {
  int32_t first_row, rows, start, table;  // `start` is a position; `table` indexes Batch::blocks
};

struct Batch {
  const int32_t* span_of;  // [rows]
  const Span* spans;
  const int32_t* blocks;  // for each span: its slot's blocks, then its pages
  char* memory;
  int64_t rows, block_bytes, slot_blocks;

  int64_t span_count() const { return span_of[rows - 1] + 1; }
  const Span& span(int64_t row) const { return spans[span_of[row]]; }
  int64_t position(int64_t row) const { return span(row).start + row - span(row).first_row; }
  char* block(const Span& span, int64_t index) const { return memory + blocks[span.table + index] * block_bytes; }
};

// State that grows with the sequence. Within a page: [parts][entries][width].
struct Paged {
  int64_t offset, parts, width;
  int64_t page_shift;  // a page holds 1 << page_shift entries
  Format format;

  char* entry(const Batch& batch, const Span& span, int64_t part, int64_t index) const {
    const int64_t within = (part << page_shift) + (index & ((1 << page_shift) - 1));
    return batch.block(span, batch.slot_blocks + (index >> page_shift)) + offset + within * width * bytes_of(format);
  }
};

// State of a fixed size. Each part is [entries][width], in one of the slot's blocks.
struct Slotted {
  const int32_t (*places)[2];  // for each part: which block, and the offset in it
  int64_t parts, entries, width;
  Format format;

  char* entry(const Batch& batch, const Span& span, int64_t part, int64_t index) const {
    return batch.block(span, places[part][0]) + places[part][1] + index * width * bytes_of(format);
  }
};
