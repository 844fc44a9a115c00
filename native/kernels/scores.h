// Dot products of queries with cached keys, for attention and the indexer.
//
// The queries play the part of weights, one to a lane, and the keys that of activations. So keys are read by
// pointer from wherever their pages are, and a softmax over them never has to cross lanes.

constexpr int KEY_BLOCK = 128;

// Up to PANEL queries as strips. PAIRS stores them in BF16, to meet BF16 keys in the CPU's BF16 dot product.
template <bool PAIRS>
struct Queries {
  using Dot = std::conditional_t<PAIRS, Bf16Dot, FloatDot>;
  const int64_t count, width, lines, strips;
  char* const packed;
  float* const staging;

  Queries(int64_t count, int64_t width, Workspace& space)
      : count(count), width(width), lines(PAIRS ? width / 2 : width), strips(ceil_div(count, STRIP)),
        packed(space.take<char>(strips * lines * LINE)), staging(space.take<float>(TILE_ROWS * width)) {
    if (count % STRIP) __builtin_memset(packed + (strips - 1) * lines * LINE, 0, lines * LINE);
  }

  void set(int64_t index, const float* query, float scale) {
    char *row = reinterpret_cast<char*>(staging), *word = packed + index / STRIP * lines * LINE + index % STRIP * 4;
    for (int64_t i = 0; i < width; i += LANES) store_as(PAIRS ? BFLOAT16 : FLOAT32, row, i, load(query + i) * scale);
    for (int64_t line = 0, end = lines; line < end; ++line) store(word + line * LINE, load<int32_t>(row + 4 * line));
  }

  // scores is [key_count][PANEL].
  void score(const char* const* keys, int64_t key_count, Format format, float* scores) const {
    for_each_tile(key_count, [&](int64_t first, int64_t height) {
      const char* rows[TILE_ROWS];
      for (int64_t r = 0; r < height; ++r) {
        rows[r] = keys[first + r];
        if (PAIRS || format == FLOAT32) continue;
        float* widened = staging + r * width;
        for (int64_t i = 0, end = width; i < end; i += LANES) store(widened + i, load_as(format, rows[r], i));
        rows[r] = reinterpret_cast<const char*>(widened);
      }
      multiply_panel<Dot>({rows, 4, packed, lines * LINE, lines, scores + first * PANEL, nullptr, 0}, height, strips);
    });
  }
};
