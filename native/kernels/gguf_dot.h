// The arithmetic of a product with GGUF's quantised types, and the kernel for a single row of activations.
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

// Adds the products of LINES lines of codes to `sums`. Those of row r are with the activations at x[r].
template <int LINES, int SHORT_SUM_LINES, int ROWS, int VECTORS, class Codes>
INLINE void add_code_products(Ints (&sums)[ROWS][VECTORS], const Codes& codes_of, const char* const (&x)[ROWS]) {
#ifdef HAS_ACC16
  constexpr int RUN = max(1, SHORT_SUM_LINES);
  UNROLL
  for (int first = 0; first < LINES; first += RUN) {
    Ints shorts[ROWS][VECTORS];
    UNROLL
    for (int line = first; line < first + RUN; ++line) {
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const Ints values = broadcast_word(x[r] + 4 * line);
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          const Ints codes = codes_of(line, v);
          const Ints pairs = SHORT_SUM_LINES ? multiply_bytes(codes, values) : multiply_signed_bytes(codes, values);
          shorts[r][v] = line == first ? pairs : add_shorts(shorts[r][v], pairs);
          if (line == first + RUN - 1) add_widened(sums[r][v], shorts[r][v]);
        }
      }
    }
  }
#else
  UNROLL
  for (int line = 0; line < LINES; ++line) {
    Ints codes[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; ++v) codes[v] = codes_of(line, v);
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      UNROLL
      for (int v = 0; v < VECTORS; ++v) sums[r][v] = dot_codes(sums[r][v], codes[v], x[r] + 4 * line);
    }
  }
#endif
}

// What a microkernel needs to know of a CodeForm. Types that agree in all this share their microkernels.
template <int GROUP_COLUMNS, bool WITH_MINS, bool WITH_BIAS, int SHORT_SUM_LINES>
struct GroupProduct {
  static constexpr int GROUPS = ACTIVATION_BLOCK / GROUP_COLUMNS;
  static constexpr int LINES = GROUP_COLUMNS / 4;

  // Adds the products of 32 columns to `totals`. The v-th vector of channels has the codes codes_of(line, v), with a
  // bias of SUM_FACTOR >> bias_shift, and scale_of(group, v) and min_of(group, v).
  template <int ROWS, int VECTORS, class Codes, class Scales, class Mins>
  static INLINE void add(Floats (&totals)[ROWS][VECTORS], const ActivationBlock* const (&blocks)[ROWS],
                         const Codes& codes_of, [[maybe_unused]] int bias_shift, const Scales& scale_of,
                         [[maybe_unused]] const Mins& min_of) {
    UNROLL
    for (int group = 0; group < GROUPS; ++group) {
      const auto sum_of = [&](int r) { return Ints{} + blocks[r]->sums[GROUPS == 2 ? group : 2]; };
      const char* x[ROWS];
      Ints sums[ROWS][VECTORS];
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        x[r] = blocks[r]->values + GROUP_COLUMNS * group;
        Ints start = WITH_BIAS ? sum_of(r) : Ints{};
        if (SHORT_SUM_LINES) start >>= bias_shift;
        UNROLL
        for (int v = 0; v < VECTORS; ++v) sums[r][v] = start;
      }
      const auto group_codes = [&](int line, int v)
                                   __attribute__((always_inline)) { return codes_of(group * LINES + line, v); };
      add_code_products<LINES, SHORT_SUM_LINES>(sums, group_codes, x);
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          Floats product = to_floats(sums[r][v]) * scale_of(group, v);
          if constexpr (WITH_MINS) product = fma(min_of(group, v), to_floats(sum_of(r)), product);
          totals[r][v] = fma(product, splat(blocks[r]->scale), totals[r][v]);
        }
      }
    }
  }
};

template <class Form>
using GroupProductOf = GroupProduct<Form::GROUP, Form::HAS_MINS, Form::BIAS != 0, Form::SHORT_SUM_LINES>;

constexpr int bias_shift_of(int bias) { return bias ? __builtin_ctz(SUM_FACTOR / bias) : 0; }

template <class Form>
INLINE Ints with_bias(Words codes, int offset) {
  return Ints(Octets(codes) + uint8_t(Form::BIAS - offset));
}

// A decoder's output for a single row. It multiplies the codes as they come, without storing them.
template <class Form>
struct RowProduct {
  const ActivationBlock* x[1];
  const char* prefetch;  // This advances as fast as the stored weights are consumed.
  Floats total[1][1] = {};

  template <class Lines>
  INLINE void put(const Lines& lines, int offset, PerGroup scales, PerGroup mins = {}) {
    constexpr int BYTES = LANES * Form::BYTES * ACTIVATION_BLOCK / Form::COLUMNS;
#if defined(ISA_AVX512) || defined(ISA_AVX2)
    asm volatile("" : "+v"(total[0][0]), "+r"(prefetch));  // GCC would otherwise gather the prefetches into one burst.
#endif
    for (int at = 0; at < BYTES; at += LINE) __builtin_prefetch(prefetch + at, 0, 2);
    prefetch += BYTES;
    GroupProductOf<Form>::add(
        total, x, [&](int line, int) __attribute__((always_inline)) { return with_bias<Form>(lines(line), offset); },
        bias_shift_of(Form::BIAS), [&](int group, int) { return scales[group]; },
        [&](int group, int) { return mins[group]; });
    ++x[0];
  }
};
