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

// Prefetches up to PANEL_STRIPS strips one after another, a few lines at a time.
class StripPrefetcher {
 public:
  void add(const StoredStrip& strip) {
    if (!strip.data) return;
    strips_[count_++] = strip;
    lines_ += ceil_div(strip.bytes(), LINE);
  }

  // Spreads the lines over this many calls of `step`.
  void spread(int64_t steps) { step_bytes_ = ceil_div(lines_, steps) * LINE; }

  INLINE void step() {
    for (int64_t bytes = 0; bytes < step_bytes_; bytes += LINE, next_ += LINE) {
      if (next_ >= end_) {
        if (started_ == count_) return;
        next_ = strips_[started_].data;
        end_ = next_ + strips_[started_++].bytes();
      }
      __builtin_prefetch(next_, 0, 2);
    }
  }

 private:
  StoredStrip strips_[PANEL_STRIPS];
  int64_t count_ = 0;
  int64_t started_ = 0;
  int64_t lines_ = 0;
  int64_t step_bytes_ = 0;
  const char* next_ = nullptr;
  const char* end_ = nullptr;
};

#ifdef HAS_ACC16
constexpr int GGUF_TILE_ROWS = TILE_ROWS / 2;  // Each output needs a register of 16-bit sums and one of 32-bit sums.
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
  StripPrefetcher* prefetcher;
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
#pragma GCC unroll 2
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
#pragma GCC unroll 1
  for (uint64_t group = 0, end = tile.blocks * GROUPS_A_BLOCK; group < end; ++group) {
    tile.prefetcher->step();
    const uint64_t block = group / GROUPS_A_BLOCK;
    const uint64_t half = group % GROUPS_A_BLOCK;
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
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) {
      const Floats row_scale = splat(rows[r][block].scale);
      [[maybe_unused]] const Floats row_sum = to_floats(sum_of(r));
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; ++v) {
        const DecodedStrip& strip = strips[v / STRIP_VECTORS];
        const int lane = v % STRIP_VECTORS * LANES;
        Floats product = to_floats(sums[r][v]) * load(strip.scales[group] + lane);
        if (HAS_MINS) product = fma(load(strip.mins[group] + lane), row_sum, product);
        float* total = out + r * PANEL + v * LANES;
        store(total, fma(product, row_scale, load(total)));
      }
    }
  }
}

// The microkernels of one code form. For each number of rows, there is one for a single strip and one for TILE_STRIPS.
using GgufMicrokernel = void (*)(const GgufTile&);
struct GgufMicrokernels {
  GgufMicrokernel narrow[GGUF_TILE_ROWS];
  GgufMicrokernel wide[GGUF_TILE_ROWS];
};

template <class Form, int... ROW>
constexpr GgufMicrokernels microkernels_of(std::integer_sequence<int, ROW...>) {
  constexpr bool IS_BIASED = Form::BIAS != 0;
  return {{multiply_gguf_tile<Form::GROUP, Form::HAS_MINS, IS_BIASED, Form::SHORT_SUM_LINES, ROW + 1, 1>...},
          {multiply_gguf_tile<Form::GROUP, Form::HAS_MINS, IS_BIASED, Form::SHORT_SUM_LINES, ROW + 1, TILE_STRIPS>...}};
}
