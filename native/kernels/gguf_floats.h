// GGUF's floating-point types. They multiply float32 activations, and each output sums its terms in column order.

// The types' numbers are those in a GGUF file.
constexpr int64_t GGUF_F32 = 0;
constexpr int64_t GGUF_F16 = 1;
constexpr int64_t GGUF_BF16 = 30;

// Calls `body` with the type as a compile-time constant.
template <class Body>
INLINE void with_float_type(int64_t type, const Body& body) {
  if (type == GGUF_F32) body(std::integral_constant<int64_t, GGUF_F32>());
  else if (type == GGUF_F16) body(std::integral_constant<int64_t, GGUF_F16>());
  else body(std::integral_constant<int64_t, GGUF_BF16>());
}

template <int64_t TYPE>
constexpr int COLUMNS_A_LINE = TYPE == GGUF_F32 ? LINE / 4 : LINE / 2;

// Calls body(i, weights) for column first + i, in order, up to `end` or for a cache line's worth of columns. The
// weights are those of the LANES rows from `lane` on.
template <int64_t TYPE, class Body>
INLINE void for_each_float_column(const StoredStrip& strip, int lane, int64_t first, int64_t end, const Body& body) {
  constexpr int PER_QUAD = COLUMNS_A_LINE<TYPE> / 4;
  const bool is_whole_line = first + COLUMNS_A_LINE<TYPE> <= end;
  // The stride of these rows is often a multiple of 4 KB. They then share one set of the L1 cache and evict each other,
  // so each is read just once, into this copy.
  alignas(LINE) char lines[LANES][LINE];
  const char* row = strip.data + lane * strip.stride + first * (16 / PER_QUAD);
  for (int r = 0; r < LANES; ++r, row += strip.stride) {
    if (is_whole_line) __builtin_memcpy(lines[r], row, LINE);
    else __builtin_memcpy(lines[r], row, LINE / 2);
  }
  NO_UNROLL
  for (int quad = 0; quad < (is_whole_line ? 4 : 2); ++quad) {
    const Quad words = StoredBlock{lines[0], LINE}.quad(16 * quad);
    UNROLL
    for (int i = 0; i < PER_QUAD; ++i) {
      if constexpr (TYPE == GGUF_F32) body(quad * PER_QUAD + i, Floats(words[i]));
      else if constexpr (TYPE == GGUF_F16) body(quad * PER_QUAD + i, from_float16(words[i / 2], i % 2));
      else body(quad * PER_QUAD + i, Floats(WideningDot::weights(Ints(words[i / 2]), i % 2)));
    }
  }
}

// Multiplies one row by `count` strips, while it prefetches the as many that follow them in `strips`. The strips
// advance together, because one has too few accumulators to hide an addition's latency.
template <int64_t TYPE>
void multiply_float_row(const StoredStrip* strips, int64_t count, const float* x, int64_t columns, float* out) {
  for (int64_t c = 0; c < count * STRIP; c += LANES) store(out + c, Floats{});
  for (int64_t first = 0, fetched = 0; first < columns; first += COLUMNS_A_LINE<TYPE>, fetched += STRIP * LINE)
    for (uint64_t c = 0; c < uint64_t(count) * STRIP; c += LANES) {
      const char* next = strips[count + c / STRIP].data;
      if (next) prefetch(next + fetched + c % STRIP * LINE, LANES * LINE);
      Floats sum = load(out + c);
      for_each_float_column<TYPE>(strips[c / STRIP], c % STRIP, first, columns,
                                  [&](int i, Floats weights) { sum = fma(weights, splat(x[first + i]), sum); });
      store(out + c, sum);
    }
}

// Writes some columns of a strip in the layout of a packed float32 matrix.
template <int64_t TYPE>
void pack_float_columns(const StoredStrip& strip, int64_t first, int64_t count, float* out) {
  NO_UNROLL
  for (int lane = 0; lane < STRIP; lane += LANES)
    for (int64_t column = 0; column < count; column += COLUMNS_A_LINE<TYPE>)
      for_each_float_column<TYPE>(strip, lane, first + column, first + count,
                                  [&](int i, Floats weights) { store(out + (column + i) * STRIP + lane, weights); });
}
