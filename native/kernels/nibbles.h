// 4-bit weights. They are a short way of writing INT8 ones: in each run of rotation_of(columns) columns, a channel's
// weight is least + step * code. So a product is the INT8 product, with its exact sums, of what they expand to.
//
// A channel's word holds 8 columns: the first four in its low nibbles, and the next four in its high ones. After a
// strip's codes come its rulers, a (step, least) pair of bytes for each run, two to a word.

constexpr int LAST_CODE = 15, WIDEST_STEP = 16;

// One run's ruler, for LANES channels.
class Ruler {
  using Shorts = uint16_t __attribute__((vector_size(LANES * 4)));
  using Octets = uint8_t __attribute__((vector_size(LANES * 4)));
  Words step_, least_;  // in each half and in each byte

 public:
  Ruler() = default;
  INLINE Ruler(const char* rulers, int64_t run) {
    const Words pair = load<Words>(rulers + run / 2 * LINE) >> uint32_t(run % 2 * 16);
    step_ = (pair & 0xff) | (pair & 0xff) << 16;
    least_ = (pair >> 8 & 0xff) * 0x01010101;
  }

  // No vector unit multiplies bytes, but no product passes 240, so two can share a 16-bit multiplication.
  INLINE Ints expand(Ints line, int pass) const {
    const Words codes = (pass ? Words(line) >> 4 : Words(line)) & 0x0f0f0f0f;
    return Ints(Octets(Shorts(codes) * Shorts(step_)) + Octets(least_));
  }
};

// Writes a strip as an INT8 one.
INLINE void expand_strip(const char* strip, int64_t columns, char* out) {
  const int64_t lines = columns / 8, run_lines = rotation_of(columns) / 8;
  for (int64_t run = 0, line = 0; line < lines; ++run, line += run_lines)
    for (int64_t at = 0; at < LINE; at += LANES * 4) {
      const Ruler ruler(strip + lines * LINE + at, run);
      for (int64_t i = line; i < line + run_lines; ++i)
        for (int pass = 0; pass < 2; ++pass)
          store(out + (2 * i + pass) * LINE + at, ruler.expand(load<Ints>(strip + i * LINE + at), pass));
    }
}

// Takes a row of INT8 weights to the nearest that codes can express, in place, and writes its words to `packed`.
// `shorten` in ops/reference/nibbles.py gives the rulers that are tried. Every sum is of whole numbers, and so exact.
INLINE void shorten_row(char* weights, int64_t columns, char* packed) {
  const int64_t width = rotation_of(columns);
  char* rulers = packed + columns / 2;
  __builtin_memset(rulers, 0, round_up(columns / width, 2) * 2);
  for (char* run = weights; run < weights + columns; run += width, packed += width / 2, rulers += 2) {
    Floats values[64 / LANES], high = splat(-INF), negated_low = high;
    for (int64_t v = 0; v < width / LANES; ++v) {
      values[v] = to_floats(load_bytes(run + v * LANES));
      high = max(high, values[v]), negated_low = max(negated_low, -values[v]);
    }
    const auto codes_of = [](Floats x, int step, int least) {
      const Floats nearest = to_floats(nearest_int((x - float(least)) * (1.0f / float(step))));
      return min(splat(LAST_CODE), max(Floats{}, nearest));
    };
    const int low = -int(lane_max(negated_low)), range = int(lane_max(high)) - low;
    int best_step = 0, best_least = 0;
    float best = INF;
    for (int narrower = 0; narrower < 3; ++narrower)
      for (int side = -1; side <= 1; ++side) {
        const int step = min(WIDEST_STEP, max(1, int(ceil_div(range, LAST_CODE)) - narrower));
        const int centred = low + ((range - LAST_CODE * step) >> 1);
        const int least = min(127 - LAST_CODE * step, max(-127, centred + side * ((step + 1) / 3)));
        Floats squares{};
        for (int64_t v = 0; v < width / LANES; ++v) {
          const Floats error = fma(codes_of(values[v], step, least), splat(float(step)), float(least) - values[v]);
          squares = fma(error, error, squares);
        }
        if (const float error = lane_sum(squares); error < best) best = error, best_step = step, best_least = least;
      }
    char codes[64];
    for (int64_t v = 0; v < width / LANES; ++v) {
      const Ints own = nearest_int(codes_of(values[v], best_step, best_least));
      store_bytes(codes + v * LANES, own);
      store_bytes(run + v * LANES, own * best_step + best_least);
    }
    for (int64_t i = 0; i < width; i += 8)
      store(packed + i / 2, load<uint32_t>(codes + i) | load<uint32_t>(codes + i + 4) << 4);
    rulers[0] = char(best_step), rulers[1] = char(best_least);
  }
}
