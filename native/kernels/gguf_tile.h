// The microkernel that multiplies several rows by GGUF's quantised types. A chunk of each strip is decoded once, into
// the L1 cache, and every tile of rows reads it there.

constexpr int CHUNK_COLUMNS = 256;
constexpr int CHUNK_BLOCKS = CHUNK_COLUMNS / ACTIVATION_BLOCK;

// Each output needs a register for its integer sum and one for its total, so tiles are narrower than the general ones.
constexpr int GGUF_TILE_STRIPS = max(1, TILE_STRIPS / 2);
// With at least 3 rows to a tile, any number of rows above 1 can be cut into tiles that have 2 or more.
constexpr int GGUF_TILE_ROWS = INT8_FORM == SHIFTED ? TILE_ROWS : 3;

// Prefetches consecutive lines, a few at each step. A CPU drops prefetches that come in a burst.
struct PrefetchSteps {
  const char* next;
  int64_t lines;

  INLINE void step() {
    NO_UNROLL
    for (int64_t line = 0; line < lines; ++line, next += LINE) __builtin_prefetch(next, 0, 2);
  }
};

// 32 decoded columns of a strip.
struct alignas(LINE) DecodedBlock {
  int32_t codes[ACTIVATION_BLOCK / 4][STRIP];
  float scales[2][STRIP];
  float mins[2][STRIP];
};

// A decoder's output that stores the channels from `lane` on.
template <class Form>
struct BlockWriter {
  DecodedBlock* next;
  int lane;
  PrefetchSteps prefetch;

  template <class Lines>
  INLINE void put(const Lines& lines, int offset, PerGroup scales, PerGroup mins = {}) {
    UNROLL
    for (int line = 0; line < 8; ++line) store(next->codes[line] + lane, with_bias<Form>(lines(line), offset));
    for (int group = 0; group < ACTIVATION_BLOCK / Form::GROUP; ++group) {
      store(next->scales[group] + lane, scales[group]);
      if (Form::HAS_MINS) store(next->mins[group] + lane, mins[group]);
    }
    ++next;
    prefetch.step();
  }
};

struct GgufTile {
  const ActivationBlock* const* rows;
  int64_t first_block;  // Where the chunk starts in each row.
  int64_t blocks;
  const DecodedBlock* decoded;  // [strips][CHUNK_BLOCKS]
  int bias_shift;
  float* out;              // The products are added to this, which is [rows][PANEL].
  PrefetchSteps prefetch;  // It takes a step for each block.
};

template <class Product, int ROWS, int STRIPS>
void multiply_gguf_tile(const GgufTile& tile) {
  constexpr int VECTORS = STRIPS * STRIP_VECTORS;
  const ActivationBlock* x[ROWS];
  Floats totals[ROWS][VECTORS];
  float* const out = tile.out;
  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    x[r] = tile.rows[r] + tile.first_block;
    UNROLL
    for (int v = 0; v < VECTORS; ++v) totals[r][v] = load(out + r * PANEL + v * LANES);
  }
  PrefetchSteps prefetch = tile.prefetch;
  NO_UNROLL
  for (const DecodedBlock *block = tile.decoded, *end = block + tile.blocks; block != end; ++block) {
    prefetch.step();
    const auto strip = [=](int v) { return block + v / STRIP_VECTORS * CHUNK_BLOCKS; };
    const auto lane = [](int v) { return v % STRIP_VECTORS * LANES; };
    Product::add(
        totals, x, [=](int line, int v) { return load<Ints>(strip(v)->codes[line] + lane(v)); }, tile.bias_shift,
        [=](int group, int v) { return load(strip(v)->scales[group] + lane(v)); },
        [=](int group, int v) { return load(strip(v)->mins[group] + lane(v)); });
    UNROLL
    for (int r = 0; r < ROWS; ++r) ++x[r];
  }
  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    UNROLL
    for (int v = 0; v < VECTORS; ++v) store(out + r * PANEL + v * LANES, totals[r][v]);
  }
}

// The tile's instances for each number of rows from 2 on: for a single strip, and for GGUF_TILE_STRIPS.
using GgufMicrokernel = void (*)(const GgufTile&);
struct GgufMicrokernels {
  GgufMicrokernel narrow[GGUF_TILE_ROWS - 1];
  GgufMicrokernel wide[GGUF_TILE_ROWS - 1];
};

template <class Product, int... ROW>
constexpr GgufMicrokernels microkernels_of(std::integer_sequence<int, ROW...>) {
  return {{multiply_gguf_tile<Product, ROW + 2, 1>...}, {multiply_gguf_tile<Product, ROW + 2, GGUF_TILE_STRIPS>...}};
}
