// Vector arithmetic that is written once for all instruction sets. The width of every row is a multiple of 16.

constexpr float INF = __builtin_inff();

template <class T>
INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

template <int... LANE>
INLINE Ints numbered(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}
INLINE Ints lane_numbers() { return numbered(std::make_integer_sequence<int, LANES>()); }

// Lane i of the result is lane Pattern::source(i) of the concatenation of a and b.
template <class Pattern, int... LANE>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(LANE)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(LANE)...});
#endif
}
template <class Pattern>
INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int DISTANCE>
struct Exchange {
  static constexpr int source(int lane) { return lane ^ DISTANCE; }
};
template <int DISTANCE>
INLINE Floats exchange(Floats x) {
  return shuffle<Exchange<DISTANCE>>(x, x);
}

template <int HALF>
struct Interleave {
  static constexpr int source(int lane) { return lane % 2 * LANES + HALF * LANES / 2 + lane / 2; }
};

// Transposes a LANES by LANES matrix in place. Each round of interleaving moves one bit of the row number into the lane
// number.
INLINE void transpose(Floats (&rows)[LANES]) {
#pragma GCC unroll 4
  for (int bit = 1; bit < LANES; bit *= 2) {
    Floats next[LANES];
#pragma GCC unroll 16
    for (int r = 0; r < LANES; ++r) {
      const Floats a = rows[r / 2];
      const Floats b = rows[r / 2 + LANES / 2];
      next[r] = r % 2 ? shuffle<Interleave<1>>(a, b) : shuffle<Interleave<0>>(a, b);
    }
#pragma GCC unroll 16
    for (int r = 0; r < LANES; ++r) rows[r] = next[r];
  }
}

template <int DISTANCE = LANES / 2>
INLINE float lane_sum(Floats x) {
  if constexpr (DISTANCE == 0) return x[0];
  else return lane_sum<DISTANCE / 2>(x + exchange<DISTANCE>(x));
}

template <int DISTANCE = LANES / 2>
INLINE float lane_max(Floats x) {
  if constexpr (DISTANCE == 0) return x[0];
  else return lane_max<DISTANCE / 2>(max(x, exchange<DISTANCE>(x)));
}

// Adding 1.5 * 2^23 pushes the fraction out of the mantissa, which rounds to the nearest even integer.
constexpr float ROUNDING_BIAS = 12582912.0f;
INLINE Ints nearest_int(Floats x) { return Ints(x + ROUNDING_BIAS) - Ints(splat(ROUNDING_BIAS)); }

// The exponential of an x that is at most 88. The error is within 2 units in the last place. The result is exactly 1 at
// 0 and exactly 0 below -87, which masked attention relies on.
INLINE Floats exp_of_bounded(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDING_BIAS));
  const Floats n = shifted - ROUNDING_BIAS;
  // r = x - n ln 2, with ln 2 in two parts so that the first product is exact.
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  const Floats power = Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// With the operands of `min` in this order, a NaN stays.
INLINE Floats exp(Floats x) { return exp_of_bounded(min(splat(88.0f), x)); }

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
INLINE Floats clamped_swiglu(Floats gate, Floats up, float limit) {
  return silu(min(splat(limit), gate)) * max(splat(-limit), min(splat(limit), up));
}
INLINE float exp(float x) { return exp(splat(x))[0]; }
INLINE float sigmoid(float x) { return sigmoid(splat(x))[0]; }

INLINE float sum_of_squares(const float* x, int64_t width) {
  Floats sum{};
  for (int64_t i = 0; i < width; i += LANES) sum = fma(load(x + i), load(x + i), sum);
  return lane_sum(sum);
}

INLINE float inverse_rms(const float* x, int64_t width, float eps) {
  return 1.0f / __builtin_sqrtf(sum_of_squares(x, width) / float(width) + eps);
}

// Writes RMSNorm of a row. `out` may be x.
INLINE void normalize(const float* x, const float* weight, int64_t width, float eps, float* out) {
  const float factor = inverse_rms(x, width, eps);
  for (int64_t i = 0; i < width; i += LANES) store(out + i, load(weight + i) * (load(x + i) * factor));
}

// Subtracts a row's mean from it, in place.
INLINE void subtract_mean(float* x, int64_t width) {
  Floats sum{};
  for (int64_t i = 0; i < width; i += LANES) sum += load(x + i);
  const float mean = lane_sum(sum) / float(width);
  for (int64_t i = 0; i < width; i += LANES) store(x + i, load(x + i) - mean);
}

// Finds the k-th largest value by a binary search over its 32 bits. Each step only counts, so nothing is sorted or
// moved.
float kth_largest(const float* values, int64_t width, int64_t k) {
  // This maps unsigned integers to floats, so that a larger integer gives a larger float.
  const auto value_of = [](uint32_t rank) {
    const uint32_t bits = rank >> 31 ? rank & 0x7fffffff : ~rank;
    return load<float>(&bits);
  };
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float candidate = value_of(rank | bit);
    Ints num_at_least{};
    // A vector comparison gives -1 in the lanes where it holds, so subtracting it counts them.
    for (int64_t i = 0; i < width; i += LANES) num_at_least -= load(values + i) >= candidate;
    if (lane_sum(to_floats(num_at_least)) >= float(k)) rank |= bit;
  }
  return rank ? value_of(rank) : -INF;
}
