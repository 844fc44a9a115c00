// The argument types of kernels. Every field is one 8-byte word, in the order in which ops/native/arguments.py writes
// them.

// A tensor of [count][width] values whose rows are `stride` values apart.
template <class T>
struct RowsOf {
  T* data;
  int64_t count;
  int64_t width;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};
using Rows = RowsOf<float>;

// A bump allocator over memory that a kernel may use freely while it runs.
struct Workspace {
  char* data;
  int64_t bytes;

  template <class T>
  T* allocate(int64_t count) {
    const int64_t size = round_up(count * int64_t(sizeof(T)), 64);
    if (size > bytes) __builtin_trap();  // The formula that sized this workspace is wrong.
    data += size;
    bytes -= size;
    return reinterpret_cast<T*>(data - size);
  }
};

INLINE Workspace thread_scratch(char* scratch) { return {scratch, THREAD_SCRATCH_BYTES}; }

// Weights are packed in strips of 16 output channels. Each 64-byte line of a strip holds one 4-byte word for each
// channel: 4 INT8, 2 BF16 or 1 float32 weights of consecutive input columns. That is the operand of every instruction
// set's dot product, so one layout serves them all.
constexpr int STRIP = 16;
constexpr int LINE = 64;

INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LINE) __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
}

// Consecutive strips of a GGUF matrix that have one type. ops/gguf_matrix.py explains the fields.
struct Segment {
  int64_t type;
  int64_t strips;
  int64_t offset;
  int64_t stride;
  int64_t codebook;  // The offset of the type's codebook, if it has one.
};

// How the rows of a GGUF matrix lie. For a packed matrix, every field is 0.
struct GgufLayout {
  const Segment* segments;  // [groups][num_segments]
  int64_t num_segments;
  int64_t is_gated;  // If so, there are two segments, whose strips alternate.
  const char* codebooks;
  const int32_t* column_order;  // It may be null.
};

// The 16 rows of one strip of a GGUF matrix.
struct StoredStrip {
  const char* data;
  int64_t stride;
  int64_t type;
  const char* codebook;

  int64_t bytes() const { return STRIP * stride; }
};

// Where a run of strips starts. In a packed matrix, `data` is that address. In a GGUF matrix, it is the address from
// which the segments' offsets count.
struct StripStart {
  const char* data;
  const Segment* segments;
  int64_t index;
};

// A weight matrix, or `groups` of them with the same shape, such as the experts of one layer.
struct Matrix {
  char* data;     // The weights, as [groups][strips][lines][16 channels][one word].
  float* scales;  // Each channel's scale, as [groups][strips * 16]. Only INT8 and INT4 weights have scales.
  int32_t* sums;  // Each channel's sum of integer weights, in the same shape as `scales`.
  int64_t groups;
  int64_t strips;
  int64_t columns;
  Format storage;    // The format of the weights.
  Format precision;  // The format of the activations that they are multiplied by.
  GgufLayout gguf{};

  int64_t lines() const {
    return storage == INT4 ? columns / 8 + ceil_div(columns / hadamard_size(columns), 2)
                           : columns * bytes_of(storage) / 4;
  }
  char* strip(int64_t group, int64_t index) const { return data + (group * strips + index) * lines() * LINE; }
  int64_t channel(int64_t group, int64_t strip) const { return (group * strips + strip) * STRIP; }
  // The size of one group with its scales and sums.
  int64_t group_bytes() const { return strips * (lines() * LINE + (precision == INT8 ? 8 * STRIP : 0)); }

  StripStart strip_start(int64_t group, int64_t index) const {
    if (storage != GGUF) return {strip(group, index), nullptr, 0};
    return {data, gguf.segments + group * gguf.num_segments, index};
  }

  // Finds the strip of a GGUF matrix that comes `count` after `start`. If there is none, the result's data is null.
  StoredStrip stored_strip(const StripStart& start, int64_t count) const {
    int64_t index = start.index + count;
    if (!start.data || index >= strips) return {};
    const Segment* segment = start.segments;
    if (gguf.is_gated) {
      segment += index % 2;
      index /= 2;
    }
    for (; index >= segment->strips; ++segment) index -= segment->strips;
    const char* rows = start.data + segment->offset + index * STRIP * segment->stride;
    return {rows, segment->stride, segment->type, gguf.codebooks + segment->codebook};
  }

  // Returns one group of a GGUF matrix, whose segments' offsets count from `base`, as a matrix of its own.
  Matrix gguf_group(int64_t index, char* base) const {
    Matrix one = *this;
    one.data = base;
    one.groups = 1;
    one.gguf.segments += index * gguf.num_segments;
    return one;
  }

  // Returns one group as a matrix of its own.
  Matrix group(int64_t index) const {
    if (storage == GGUF) return gguf_group(index, data);
    if (precision != INT8) return {strip(index, 0), nullptr, nullptr, 1, strips, columns, storage, precision};
    const int64_t first = channel(index, 0);
    return {strip(index, 0), scales + first, sums + first, 1, strips, columns, storage, precision};
  }

  // Returns a matrix of one such group, whose weights, scales and sums lie one after another at `blob`.
  Matrix stored_at(char* blob) const {
    if (precision != INT8) return {blob, nullptr, nullptr, 1, strips, columns, storage, precision};
    float* own_scales = reinterpret_cast<float*>(blob + strips * lines() * LINE);
    int32_t* own_sums = reinterpret_cast<int32_t*>(own_scales + strips * STRIP);
    return {blob, own_scales, own_sums, 1, strips, columns, storage, precision};
  }
};

// Consecutive tokens of one sequence in a step. `StepTables.fill` in ops/batch.py writes these fields.
struct Span {
  int32_t first_row;
  int32_t rows;
  int32_t start;          // The position of its first token in the sequence.
  int32_t block_table;    // Where its block table starts in Batch::block_tables: its state slot, and then its KV pages.
  int32_t pending;        // The number of tokens in the delta rule's replay buffer before this step.
  int32_t uncommitted;    // The number of tokens in the replay buffer after this step.
  int32_t num_snapshots;  // The number of state snapshots to write during this step.
  int32_t snapshot_table;  // Where they start in Batch::block_tables. Each is a position followed by its blocks.

  int64_t end() const { return start + rows; }
};

// The spans of a step, and the block pool that holds their state.
struct Batch {
  const int32_t* span_of_row;  // The index of each row's span, as [rows].
  const Span* spans;
  const int32_t* block_tables;
  char* memory;  // The block pool, as [blocks][block_bytes].
  int64_t rows;
  int64_t block_bytes;
  int64_t slot_blocks;
  int64_t snapshot_blocks;

  int64_t span_count() const { return span_of_row[rows - 1] + 1; }
  const Span& span(int64_t row) const { return spans[span_of_row[row]]; }
  int64_t position(int64_t row) const { return span(row).start + row - span(row).first_row; }
  char* block(const Span& span, int64_t index) const {
    return memory + block_tables[span.block_table + index] * block_bytes;
  }

  // Describes one of a span's snapshots as a span that ends at the snapshot's position and has the snapshot's blocks as
  // its state slot. Code that writes a span's final state can then write a snapshot too.
  Span snapshot(Span span, int64_t index) const {
    span.block_table = int32_t(span.snapshot_table + index * (1 + snapshot_blocks) + 1);
    span.rows = block_tables[span.block_table - 1] - span.start;
    return span;
  }
};

// One layer's paged KV cache, or any other state that grows with the sequence. It starts at `offset` within each page,
// and is laid out there as [parts][entries][one entry]. For keys and values, a part is a KV head.
struct PagedCache {
  int64_t offset;
  int64_t parts;
  int64_t width;
  int64_t page_bits;  // A page holds 1 << page_bits entries.
  int64_t lag;        // The MTP layer's sequence starts this many tokens late, so its entry i is stored at i + lag.
  Format format;
  // Under decode context parallelism (DCP), stored entries go round-robin to 1 << dcp_bits ranks. This is `dcp_rank`.
  int64_t dcp_bits;
  int64_t dcp_rank;

  int64_t dcp_mask() const { return (1 << dcp_bits) - 1; }
  bool owns(int64_t index) const { return ((index + lag) & dcp_mask()) == dcp_rank; }
  // Returns the index of the n-th entry that this rank owns.
  int64_t owned_index(int64_t n) const { return ((dcp_rank - lag) & dcp_mask()) + (n << dcp_bits); }
  int64_t num_owned_before(int64_t end) const { return (end - owned_index(0) + dcp_mask()) >> dcp_bits; }

  char* entry(const Batch& batch, const Span& span, int64_t part, int64_t index) const {
    const int64_t stored = (index + lag) >> dcp_bits;
    const int64_t within = (part << page_bits) + (stored & ((1 << page_bits) - 1));
    return batch.block(span, batch.slot_blocks + (stored >> page_bits)) + offset + within * entry_bytes(format, width);
  }
};

// State of a fixed size, such as a recurrent state. Each part is [entries][width], and lies within one block of the
// sequence's state slot.
struct SlotState {
  const int32_t (
      *part_locations)[2];  // For each part, the index of its block in the slot and its offset in that block.
  int64_t parts;
  int64_t entries;
  int64_t width;
  Format format;

  char* entry(const Batch& batch, const Span& span, int64_t part, int64_t index) const {
    return batch.block(span, part_locations[part][0]) + part_locations[part][1] + index * width * bytes_of(format);
  }
};
