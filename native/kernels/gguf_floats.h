// GGUF's floating-point types, which multiply float32 activations.
//
// Their rows are not transposed. Each output is a dot product: every lane sums its own columns in order, and the lanes
// are added at the end. That is the same in a tile of any height.

// The types' numbers are those in a GGUF file.
constexpr int64_t GGUF_F32 = 0;
constexpr int64_t GGUF_F16 = 1;
constexpr int64_t GGUF_BF16 = 30;

// A tile is wide and low, because its weights stay in the L1 cache while rows come from the L2 cache. Only AVX-512 and
// NEON have the registers for 8 channels.
#if defined(ISA_AVX512) || defined(ISA_NEON)
constexpr int FLOAT_TILE_CHANNELS = 8;
#else
constexpr int FLOAT_TILE_CHANNELS = 4;
#endif
constexpr int FLOAT_TILE_ROWS = 3;

INLINE Floats load_gguf_floats(int64_t type, const char* row, int64_t i) {
  return type == GGUF_F16 ? load_float16(row + 2 * i) : load_as(type == GGUF_F32 ? FLOAT32 : BFLOAT16, row, i);
}

struct FloatTile {
  const float* const* rows;
  const char* weights;
  int64_t stride;
  int64_t columns;
  const char* prefetch;  // Unless this is null, the tile prefetches as many bytes from it as it has weights.
  float* out;            // [rows][PANEL]
};

template <int64_t TYPE, int ROWS>
void multiply_float_tile(const FloatTile& tile) {
  constexpr int STEP_BYTES = FLOAT_TILE_CHANNELS * LANES * (TYPE == GGUF_F32 ? 4 : 2);
  Floats sums[ROWS][FLOAT_TILE_CHANNELS] = {};
  const float* rows[ROWS];
  for (int r = 0; r < ROWS; ++r) rows[r] = tile.rows[r];
  const char* next = tile.prefetch;
  for (int64_t i = 0; i < tile.columns; i += LANES) {
    if (next) {
      prefetch(next, STEP_BYTES);
      next += STEP_BYTES;
    }
    UNROLL
    for (int c = 0; c < FLOAT_TILE_CHANNELS; ++c) {
      const Floats weights = load_gguf_floats(TYPE, tile.weights + c * tile.stride, i);
      UNROLL
      for (int r = 0; r < ROWS; ++r) sums[r][c] = fma(weights, load(rows[r] + i), sums[r][c]);
    }
  }
  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    UNROLL
    for (int c = 0; c < FLOAT_TILE_CHANNELS; ++c) tile.out[r * PANEL + c] = lane_sum(sums[r][c]);
  }
}

template <int... ROW>
INLINE void multiply_float_tile(int64_t type, int64_t rows, const FloatTile& tile, std::integer_sequence<int, ROW...>) {
  static constexpr void (*instances[3][FLOAT_TILE_ROWS])(const FloatTile&) = {
      {multiply_float_tile<GGUF_F32, ROW + 1>...},
      {multiply_float_tile<GGUF_F16, ROW + 1>...},
      {multiply_float_tile<GGUF_BF16, ROW + 1>...}};
  instances[min<int64_t>(type, 2)][rows - 1](tile);
}

// Multiplies `count` rows by a strip, and prefetches the strip at `next`. `out` is [count][PANEL].
void multiply_float_strip(const StoredStrip& strip, const float* const* rows, int64_t count, int64_t columns,
                          const char* next, float* out) {
  for (int channel = 0; channel < STRIP; channel += FLOAT_TILE_CHANNELS) {
    const int64_t offset = channel * strip.stride;
    FloatTile tile{rows, strip.data + offset, strip.stride, columns, next ? next + offset : nullptr, out};
    for_each_tile<FLOAT_TILE_ROWS>(count, [&](int64_t first, int64_t height) {
      tile.rows = rows + first;
      tile.out = out + first * PANEL + channel;
      multiply_float_tile(strip.type, height, tile, std::make_integer_sequence<int, FLOAT_TILE_ROWS>());
      tile.prefetch = nullptr;
    });
  }
}
