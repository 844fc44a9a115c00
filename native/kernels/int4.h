// INT4 weights, which are a compressed form of INT8 weights. A channel's columns are divided into quantisation groups
// of hadamard_size(columns). Each group has an integer scale and an integer zero point, which is the weight that code 0
// stands for:
//
//   INT8 weight = zero_point + scale * code
//
// So a product with INT4 weights is the INT8 product, with its exact sums, of the weights that they dequantise to.
//
// A channel's 4-byte word holds the codes of 8 columns: the first four in the low 4 bits of its bytes, and the next
// four in the high 4 bits. After a strip's codes come its groups' (scale, zero point) pairs of bytes, two pairs to a
// word.

constexpr int MAX_CODE = 15;
constexpr int MAX_GROUP_SCALE = 16;

// The scale and zero point of one quantisation group, for LANES channels.
class Int4Group {
  using Shorts = uint16_t __attribute__((vector_size(LANES * 4)));
  Words scale_;       // Each channel's scale, repeated in both 16-bit halves of its lane.
  Words zero_point_;  // Each channel's zero point, repeated in all four bytes of its lane.

 public:
  Int4Group() = default;
  INLINE Int4Group(const char* group_params, int64_t group) {
    const Words pair = load<Words>(group_params + group / 2 * LINE) >> uint32_t(group % 2 * 16);
    scale_ = (pair & 0xff) | (pair & 0xff) << 16;
    zero_point_ = (pair >> 8 & 0xff) * 0x01010101;
  }

  // Returns the INT8 weights of a word's first four columns (pass 0) or last four (pass 1). No vector unit multiplies
  // bytes, but scale * code is at most 240, so two codes can share one 16-bit multiplication.
  INLINE Ints dequantize(Ints line, int pass) const {
    const Words codes = (pass ? Words(line) >> 4 : Words(line)) & 0x0f0f0f0f;
    return Ints(Octets(Shorts(codes) * Shorts(scale_)) + Octets(zero_point_));
  }
};

// Expands one strip of INT4 weights (STRIP output channels by `columns` inputs) to INT8, and writes it to `out`.
INLINE void dequantize_strip(const char* strip, int64_t columns, char* out) {
  const int64_t lines = columns / 8;
  const int64_t group_lines = hadamard_size(columns) / 8;
  for (int64_t group = 0, line = 0; line < lines; ++group, line += group_lines)
    for (int64_t at = 0; at < LINE; at += LANES * 4) {
      const Int4Group params(strip + lines * LINE + at, group);
      for (int64_t i = line; i < line + group_lines; ++i)
        for (int pass = 0; pass < 2; ++pass)
          store(out + (2 * i + pass) * LINE + at, params.dequantize(load<Ints>(strip + i * LINE + at), pass));
    }
}

// Quantises a row of INT8 weights to INT4. It writes the codes, scales and zero points to `packed`, and replaces
// `weights` with the values that they dequantise to. `quantize_int4` in ops/reference/int4.py describes the search for
// each group's scale and zero point. Every sum here is of whole numbers, so it is exact.
INLINE void quantize_row_int4(char* weights, int64_t columns, char* packed) {
  const int64_t group_size = hadamard_size(columns);
  char* group_params = packed + columns / 2;
  __builtin_memset(group_params, 0, round_up(columns / group_size, 2) * 2);
  for (char* group = weights; group < weights + columns;
       group += group_size, packed += group_size / 2, group_params += 2) {
    Floats values[64 / LANES];
    Floats high = splat(-INF);
    Floats negated_low = high;
    for (int64_t v = 0; v < group_size / LANES; ++v) {
      values[v] = to_floats(load_bytes(group + v * LANES));
      high = max(high, values[v]);
      negated_low = max(negated_low, -values[v]);
    }
    const auto codes_of = [](Floats x, int scale, int zero_point) {
      const Floats nearest = to_floats(nearest_int((x - float(zero_point)) * (1.0f / float(scale))));
      return min(splat(MAX_CODE), max(Floats{}, nearest));
    };
    const int low = -int(lane_max(negated_low));
    const int range = int(lane_max(high)) - low;
    int best_scale = 0;
    int best_zero_point = 0;
    float best_error = INF;
    for (int shrink = 0; shrink < 3; ++shrink)
      for (int side = -1; side <= 1; ++side) {
        const int scale = min(MAX_GROUP_SCALE, max(1, int(ceil_div(range, MAX_CODE)) - shrink));
        const int centered = low + ((range - MAX_CODE * scale) >> 1);
        const int zero_point = min(127 - MAX_CODE * scale, max(-127, centered + side * ((scale + 1) / 3)));
        Floats squares{};
        for (int64_t v = 0; v < group_size / LANES; ++v) {
          const Floats error =
              fma(codes_of(values[v], scale, zero_point), splat(float(scale)), float(zero_point) - values[v]);
          squares = fma(error, error, squares);
        }
        const float error = lane_sum(squares);
        if (error < best_error) {
          best_error = error;
          best_scale = scale;
          best_zero_point = zero_point;
        }
      }
    char codes[64];
    for (int64_t v = 0; v < group_size / LANES; ++v) {
      const Ints chosen_codes = nearest_int(codes_of(values[v], best_scale, best_zero_point));
      store_bytes(codes + v * LANES, chosen_codes);
      store_bytes(group + v * LANES, chosen_codes * best_scale + best_zero_point);
    }
    for (int64_t i = 0; i < group_size; i += 8)
      store(packed + i / 2, load<uint32_t>(codes + i) | load<uint32_t>(codes + i + 4) << 4);
    group_params[0] = char(best_scale);
    group_params[1] = char(best_zero_point);
  }
}
