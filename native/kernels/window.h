// Windows: the last few rows of a sequence, in a ring indexed by position. And the convolution that reads one.

// One part of an earlier row, in the window's format whether it comes from this step or from the ring.
struct Recent {
  const char* data;
  Format source, format;

  Recent() = default;
  Recent(const Rows& x, const Slotted& window, const Batch& batch, int64_t row, int64_t back, int64_t part)
      : format(window.format) {
    const Span& span = batch.span(row);
    const bool in_step = row - back >= span.first_row;
    source = in_step ? FLOAT32 : format;
    data = in_step ? reinterpret_cast<const char*>(x[row - back] + part * window.width)
                   : window.entry(batch, span, part, (batch.position(row) - back) % window.entries);
  }

  Floats operator[](int64_t i) const { return source == FLOAT32 ? rounded_as(format, load(data + 4 * i)) : load_as(source, data, i); }
};

// Moves each span's last rows into its ring, once nothing in the step needs the older ones.
void remember(Pool& pool, const Rows& x, const Slotted& window, const Batch& batch) {
  for_each_part(pool, batch.span_count(), window.parts, window.width, [&](int64_t index, int64_t part) {
    const Span& span = batch.spans[index];
    for (int64_t t = max<int64_t>(0, span.rows - window.entries); t < span.rows; ++t) {
      char* entry = window.entry(batch, span, part, (span.start + t) % window.entries);
      const float* from = x[span.first_row + t] + part * window.width;
      for (int64_t i = 0; i < window.width; i += LANES) store_as(window.format, entry, i, load(from + i));
    }
  });
}

constexpr int MAX_TAPS = 16;

// SiLU of a causal depthwise convolution. `taps` is [taps][channels], the current row's last.
void short_conv(Pool& pool, Rows x, Rows taps, Slotted window, Batch batch, Rows out) {
  const int64_t width = window.width;
  for_each_part(pool, x.count, window.parts, taps.count * width, [&](int64_t row, int64_t part) {
    const int64_t reach = min(taps.count, batch.position(row) + 1);
    Recent inputs[MAX_TAPS];
    for (int64_t back = 0; back < reach; ++back) inputs[back] = Recent(x, window, batch, row, back, part);
    const float* newest_tap = taps[taps.count - 1] + part * width;
    float* to = out[row] + part * width;
    for (int64_t i = 0, stride = taps.stride; i < width; i += LANES) {
      Floats sum{};
      for (int64_t back = 0; back < reach; ++back) sum = fma(inputs[back][i], load(newest_tap - back * stride + i), sum);
      store(to + i, silu(sum));
    }
  });
  remember(pool, x, window, batch);
}
