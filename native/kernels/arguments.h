// The arguments of kernels. Every field is one 8-byte word, in the order that ops/native/arguments.py writes.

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

INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LINE) __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
}

struct Matrix {
  char* data;     // [groups][strips][lines][16 channels][one word]
  float* scales;  // [groups][strips * 16], for INT8 and INT4
  int32_t* sums;  // likewise: each channel's sum of weights
  int64_t groups, strips, columns;
  Format storage, precision;  // of the weights, and of the activations that meet them

  int64_t lines() const {
    return storage == INT4 ? columns / 8 + ceil_div(columns / rotation_of(columns), 2)
                           : columns * bytes_of(storage) / 4;
  }
  char* strip(int64_t group, int64_t index) const { return data + (group * strips + index) * lines() * LINE; }
  int64_t channel(int64_t group, int64_t strip) const { return (group * strips + strip) * STRIP; }
};

struct Span {
  int32_t first_row, rows, start;  // `start` is a position
  int32_t table;                   // where in Batch::blocks its slot and then its pages are listed
  int32_t pending, unsettled;      // tokens that wait in the delta rule's ring, before the step and after it
  int32_t saves, save_table;       // checkpoints to write on the way; each is a position and then its blocks

  int64_t end() const { return start + rows; }
};

struct Batch {
  const int32_t* span_of;  // [rows]
  const Span* spans;
  const int32_t* blocks;
  char* memory;
  int64_t rows, block_bytes, slot_blocks, checkpoint_blocks;

  int64_t span_count() const { return span_of[rows - 1] + 1; }
  const Span& span(int64_t row) const { return spans[span_of[row]]; }
  int64_t position(int64_t row) const { return span(row).start + row - span(row).first_row; }
  char* block(const Span& span, int64_t index) const { return memory + blocks[span.table + index] * block_bytes; }

  // A save, as the span that would end at its position and have its blocks for a slot.
  Span save(Span span, int64_t index) const {
    span.table = int32_t(span.save_table + index * (1 + checkpoint_blocks) + 1);
    span.rows = blocks[span.table - 1] - span.start;
    return span;
  }
};

// State that grows with the sequence. Within a page: [parts][entries][one entry].
struct Paged {
  int64_t offset, parts, width;
  int64_t page_bits;  // a page holds 1 << page_bits entries
  int64_t lag;        // the sequence that it describes starts this many tokens late, and is stored as many entries on
  Format format;
  // Entries are dealt out among 1 << stripe_bits ranks as they are stored, and this one keeps those of `stripe`.
  int64_t stripe_bits, stripe;

  int64_t last_stripe() const { return (1 << stripe_bits) - 1; }
  bool keeps(int64_t index) const { return ((index + lag) & last_stripe()) == stripe; }
  // The index of the n-th entry that it keeps, and how many it keeps before `end`.
  int64_t kept(int64_t n) const { return ((stripe - lag) & last_stripe()) + (n << stripe_bits); }
  int64_t kept_before(int64_t end) const { return (end - kept(0) + last_stripe()) >> stripe_bits; }

  char* entry(const Batch& batch, const Span& span, int64_t part, int64_t index) const {
    const int64_t stored = (index + lag) >> stripe_bits;
    const int64_t within = (part << page_bits) + (stored & ((1 << page_bits) - 1));
    return batch.block(span, batch.slot_blocks + (stored >> page_bits)) + offset + within * entry_bytes(format, width);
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
