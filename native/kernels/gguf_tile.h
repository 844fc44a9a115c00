// The microkernel for GGUF's quantised types. It multiplies a few rows of activations by a decoded chunk.
//
// Each group's sum of products is an exact integer. It is scaled and added to the output in float32, group after group,
// so an output's bits do not depend on the shape of the tile that it falls in, nor on how the integers were added.

constexpr int ACTIVATION_BLOCK = 32;

// 32 activations in INT8. A scale for each block keeps an outlier from costing the rest of its row their precision.
struct ActivationBlock {
  char values[ACTIVATION_BLOCK];
  float scale;
  int32_t sums[3];  // The sums of the first 16 values, of the last 16 and of all, each times -SUM_FACTOR.
};

INLINE void quantize_block(const float* x, ActivationBlock& block) {
  const float largest = max_abs(x, ACTIVATION_BLOCK);
  const float factor = 127.0f / largest;
  block.scale = largest / 127.0f;
  for (int half = 0; half < 2; ++half) {
    Ints sum{};
    for (int i = 16 * half; i < 16 * half + 16; i += LANES) {
      const Ints values = nearest_int(load(x + i) * factor);
      store_bytes(block.values + i, values);
      sum += (values + 128) & 0xff;  // The mask keeps the sum small even if a value came from a NaN.
    }
    block.sums[half] = (16 * 128 - int32_t(lane_sum(to_floats(sum)))) * SUM_FACTOR;
  }
  block.sums[2] = block.sums[0] + block.sums[1];
}

// Divides up to PANEL_STRIPS strips into equal pieces, to be prefetched one after another.
class StripPrefetcher {
 public:
  void add(const StoredStrip& strip) {
    if (strip.data) strips_[count_++] = strip;
  }

  // Returns the lines of one step, if there will be `pieces` pieces of `steps` steps each.
  int64_t divide(int64_t pieces, int64_t steps) {
    if (!count_) return 0;
    const int64_t lines = ceil_div(strips_[0].bytes(), max<int64_t>(1, pieces / count_) * steps * LINE);
    piece_bytes_ = lines * steps * LINE;
    return lines;
  }

  // Returns the start of the next piece, or null if there is none. It may reach a little past the end of its strip.
  const char* next_piece() {
    if (offset_ >= strips_[index_].bytes() && index_ + 1 < count_) {
      ++index_;
      offset_ = 0;
    }
    if (offset_ >= strips_[index_].bytes()) return nullptr;
    offset_ += piece_bytes_;
    return strips_[index_].data + offset_ - piece_bytes_;
  }

 private:
  StoredStrip strips_[PANEL_STRIPS] = {};
  int64_t count_ = 0;
  int64_t index_ = 0;
  int64_t offset_ = 0;
  int64_t piece_bytes_ = 0;
};

// Each output needs a register for its integer sum and one for its total, so tiles are narrower than the general ones.
constexpr int GGUF_TILE_STRIPS = max(1, TILE_STRIPS / 2);
#ifdef HAS_ACC16
constexpr int GGUF_TILE_ROWS = TILE_ROWS / 2;  // Here each also needs one for its 16-bit sums.
#else
constexpr int GGUF_TILE_ROWS = TILE_ROWS;
#endif

struct GgufTile {
  const ActivationBlock* const* rows;
  int64_t first_block;  // Where the chunk starts in each row.
  int64_t blocks;
  const DecodedStrip* strips;
  int bias_shift;  // The codes' bias is SUM_FACTOR >> bias_shift.
  float* out;      // The products are added to this, which is [rows][PANEL].
  // For each block, the tile prefetches `prefetch_lines` more lines from this address on, unless it is null.
  const char* prefetch;
  int64_t prefetch_lines;
};

// Adds the products of LINES lines of codes to `sums`. Those of row r are with the activations at x[r].
template <int LINES, int SHORT_SUM_LINES, int ROWS, int VECTORS, class Codes>
INLINE void add_code_products(Ints (&sums)[ROWS][VECTORS], const Codes& codes_of, const char* const (&x)[ROWS]) {
#ifdef HAS_ACC16
  constexpr int RUN = max(1, SHORT_SUM_LINES);
#pragma GCC unroll 8
  for (int first = 0; first < LINES; first += RUN) {
    Ints shorts[ROWS][VECTORS];
#pragma GCC unroll 8
    for (int line = first; line < first + RUN; ++line)
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; ++r) {
        const Ints values = broadcast_word(x[r] + 4 * line);
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v) {
          const Ints codes = codes_of(line, v);
          const Ints pairs = SHORT_SUM_LINES ? multiply_bytes(codes, values) : multiply_signed_bytes(codes, values);
          shorts[r][v] = line == first ? pairs : add_shorts(shorts[r][v], pairs);
          if (line == first + RUN - 1) add_widened(sums[r][v], shorts[r][v]);
        }
      }
  }
#else
#pragma GCC unroll 8
  for (int line = 0; line < LINES; ++line) {
    Ints codes[VECTORS];
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) codes[v] = codes_of(line, v);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; ++v) sums[r][v] = dot_codes(sums[r][v], codes[v], x[r] + 4 * line);
  }
#endif
}

template <int GROUP, bool HAS_MINS, bool IS_BIASED, int SHORT_SUM_LINES, int ROWS, int STRIPS>
void multiply_gguf_tile(const GgufTile& tile) {
  constexpr int VECTORS = STRIPS * STRIP_VECTORS;
  constexpr int LINES = GROUP / 4;
  constexpr int GROUPS_A_BLOCK = ACTIVATION_BLOCK / GROUP;
  const ActivationBlock* rows[ROWS];
  for (int r = 0; r < ROWS; ++r) rows[r] = tile.rows[r] + tile.first_block;
  const DecodedStrip* const strips = tile.strips;
  float* const out = tile.out;
  [[maybe_unused]] const int bias_shift = tile.bias_shift;
  const char* prefetch = tile.prefetch;
  const int64_t prefetch_lines = prefetch ? tile.prefetch_lines : 0;
  Floats totals[ROWS][VECTORS];
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) totals[r][v] = load(out + r * PANEL + v * LANES);
#pragma GCC unroll 1
  for (int64_t block = 0, end = tile.blocks; block < end; ++block) {
#pragma GCC unroll 1
    for (int64_t line = 0; line < prefetch_lines; ++line, prefetch += LINE) __builtin_prefetch(prefetch, 0, 2);
#pragma GCC unroll 2
    for (int half = 0; half < GROUPS_A_BLOCK; ++half) {
      const int64_t group = block * GROUPS_A_BLOCK + half;
      const auto sum_of = [&](int r) { return Ints{} + rows[r][block].sums[GROUP == 16 ? half : 2]; };
      const char* x[ROWS];
      Ints sums[ROWS][VECTORS];
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; ++r) {
        x[r] = rows[r][block].values + 16 * half;
        Ints start = IS_BIASED ? sum_of(r) : Ints{};
        if (SHORT_SUM_LINES) start >>= bias_shift;
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v) sums[r][v] = start;
      }
      const auto codes_of = [&](int line, int v) {
        return load<Ints>(strips[v / STRIP_VECTORS].codes[group * LINES + line] + v % STRIP_VECTORS * LANES);
      };
      add_code_products<LINES, SHORT_SUM_LINES>(sums, codes_of, x);
      Floats scales[VECTORS];
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; ++v)
        scales[v] = load(strips[v / STRIP_VECTORS].scales[group] + v % STRIP_VECTORS * LANES);
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; ++r) {
        const Floats row_scale = splat(rows[r][block].scale);
        [[maybe_unused]] const Floats row_sum = to_floats(sum_of(r));
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v) {
          Floats product = to_floats(sums[r][v]) * scales[v];
          const float* mins = strips[v / STRIP_VECTORS].mins[group] + v % STRIP_VECTORS * LANES;
          if (HAS_MINS) product = fma(load(mins), row_sum, product);
          totals[r][v] = fma(product, row_scale, totals[r][v]);
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) store(out + r * PANEL + v * LANES, totals[r][v]);
}

// The microkernels of one code form. For each number of rows, there is one for a single strip and one for more.
using GgufMicrokernel = void (*)(const GgufTile&);
struct GgufMicrokernels {
  GgufMicrokernel narrow[GGUF_TILE_ROWS];
  GgufMicrokernel wide[GGUF_TILE_ROWS];
};

template <class Form, int... ROW>
constexpr GgufMicrokernels microkernels_of(std::integer_sequence<int, ROW...>) {
  constexpr bool IS_BIASED = Form::BIAS != 0;
  return {{multiply_gguf_tile<Form::GROUP, Form::HAS_MINS, IS_BIASED, Form::SHORT_SUM_LINES, ROW + 1, 1>...},
          {multiply_gguf_tile<Form::GROUP, Form::HAS_MINS, IS_BIASED, Form::SHORT_SUM_LINES, ROW + 1,
                              GGUF_TILE_STRIPS>...}};
}
