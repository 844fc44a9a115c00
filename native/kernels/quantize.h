// Rotation and rounding to INT8, for activations at run time and for weights at load.

template <int DISTANCE = 1>
INLINE Floats butterflies_within(Floats x) {
  if constexpr (DISTANCE == LANES) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & DISTANCE) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies_within<2 * DISTANCE>(fma(x, signs, exchange<DISTANCE>(x)));
  }
}

// Multiplies each `block` values by the Hadamard matrix of that size, unnormalised. This spreads an outlier over
// its block, so that one scale can serve a whole row.
INLINE void hadamard(const float* x, int64_t width, int64_t block, float* out) {
  for (int64_t i = 0; i < width; i += LANES) store(out + i, butterflies_within(load(x + i)));
  for (int64_t distance = LANES; distance < block; distance *= 2)
    for (int64_t pair = 0; pair < width / 2; pair += LANES) {
      float* low = out + pair + (pair & -distance);
      const Floats a = load(low), b = load(low + distance);
      store(low, a + b);
      store(low + distance, a - b);
    }
}

// Rotates a row into `rotated`, which may be x, and rounds it into [-127, 127] + shift. Returns the scale.
INLINE float quantize_row(const float* x, int64_t width, int64_t block, int shift, float* rotated, char* out) {
  hadamard(x, width, block, rotated);
  Floats peaks{}, poison{};
  for (int64_t i = 0; i < width; i += LANES) {
    peaks = max(abs(load(rotated + i)), peaks);
    poison += load(rotated + i) * 0.0f;  // rounding would hide a NaN, so the scale carries it on
  }
  const float peak = max(lane_max(peaks), 1e-30f), factor = 127.0f / peak;
  for (int64_t i = 0; i < width; i += LANES) store_bytes(out + i, nearest_int(load(rotated + i) * factor) + shift);
  return peak / 127.0f + lane_sum(poison);
}

// Writes rows of a checkpoint into a matrix. Row i goes to channel channels[i] of the group.
void pack_rows(Pool& pool, RowsOf<char> source, Format format, const int64_t* channels, int64_t group, Matrix matrix) {
  run_tasks(pool, ceil_div(source.count, STRIP), [&](int64_t task, char* scratch) {
    Workspace space = thread_scratch(scratch);
    float* row = space.take<float>(matrix.columns);
    char* packed = space.take<char>(matrix.lines() * 4);
    for (int64_t r = task * STRIP; r < min(source.count, (task + 1) * STRIP); ++r) {
      for (int64_t i = 0; i < matrix.columns; i += LANES) store(row + i, load_as(format, source[r], i));
      if (matrix.storage == INT8) {
        const int64_t channel = matrix.channel(group, 0) + channels[r];
        // Both sides of the product are rotated, which multiplies it by the block's width.
        matrix.scales[channel] = quantize_row(row, matrix.columns, matrix.rotation, 0, row, packed) / matrix.rotation;
        int32_t sum = 0;
        for (int64_t i = 0; i < matrix.columns; ++i) sum += int8_t(packed[i]);
        matrix.sums[channel] = sum;
      } else {
        for (int64_t i = 0; i < matrix.columns; i += LANES) store_as(matrix.storage, packed, i, load(row + i));
      }
      char* word = matrix.strip(group, channels[r] / STRIP) + channels[r] % STRIP * 4;
      for (int64_t line = 0, lines = matrix.lines(); line < lines; ++line)
        store(word + line * LINE, load<int32_t>(packed + 4 * line));
    }
  });
}
