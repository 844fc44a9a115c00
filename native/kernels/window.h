// Windows: the last few rows of a sequence, in a ring indexed by position. And the convolution that reads one.

// One part of the row at some position, in the window's format whether it comes from this step or from the ring.
struct Recent {
  const char* data;
  Format source, format;

  Recent() = default;
  INLINE Recent(const Rows& x, const Slotted& window, const Batch& batch, const Span& span, int64_t position,
                int64_t part)
      : source(position >= span.start ? FLOAT32 : window.format), format(window.format) {
    data = position >= span.start
               ? reinterpret_cast<const char*>(x[span.first_row + position - span.start] + part * window.width)
               : window.entry(batch, span, part, position % window.entries);
  }

  INLINE Floats operator[](int64_t i) const {
    return source == FLOAT32 ? rounded_as(format, load(data + 4 * i)) : load_as(source, data, i);
  }
};

// Moves each span's last rows into its ring, and into its checkpoints the rows before each of them.
void remember(Pool& pool, Rows x, Slotted window, Batch batch) {
  for_each_part(pool, batch.span_count(), window.parts, window.width, [&](int64_t index, int64_t part) {
    const Span& span = batch.spans[index];
    const auto write = [&](const Span& target, int64_t earliest) {
      for (int64_t position = max(earliest, target.end() - window.entries); position < target.end(); ++position) {
        const Recent row(x, window, batch, span, position, part);
        char* entry = window.entry(batch, target, part, position % window.entries);
        for (int64_t i = 0; i < window.width; i += LANES) store_as(window.format, entry, i, row[i]);
      }
    };
    for (int64_t save = 0; save < span.saves; ++save) write(batch.save(span, save), 0);
    write(span, span.start);
  });
}

// The row before each, and zero before the first.
void previous_rows(Pool& pool, Rows x, Slotted window, Batch batch, Rows out) {
  for_each_part(pool, out.count, window.parts, window.width, [&](int64_t row, int64_t part) {
    float* to = out[row] + part * window.width;
    if (batch.position(row) == 0) return void(__builtin_memset(to, 0, window.width * 4));
    const Recent previous(x, window, batch, batch.span(row), batch.position(row) - 1, part);
    for (int64_t i = 0; i < window.width; i += LANES) store(to + i, previous[i]);
  });
}

// Each token's place in each axis, and then the count of places after it. `given` has the terms of negative tokens.
void place_tokens(Pool& pool, const int32_t* tokens, Rows given, Slotted window, Batch batch, Rows out) {
  const int64_t axes = given.width - 1;
  float count = 0;
  for (int64_t row = 0; row < out.count; ++row) {
    if (const Span& span = batch.span(row); row == span.first_row)
      count = span.start ? load<float>(window.entry(batch, span, 0, (span.start - 1) % window.entries) + 4 * axes) : 0;
    __builtin_memset(out[row], 0, out.width * 4);
    for (int64_t i = 0; i <= axes; ++i) out[row][i] = count + (tokens[row] < 0 ? given[row][i] : float(i == axes));
    count = out[row][axes];
  }
  remember(pool, out, window, batch);
}

constexpr int MAX_TAPS = 16;

// SiLU of a causal depthwise convolution. `taps` is [taps][channels], the current row's last.
//
// A task has a run of rows and some of the parts. It keeps their latest inputs in a ring, so each is read and rounded
// once, and all that a row needs is in the L1 cache.
void short_conv(Pool& pool, Rows x, Rows taps, Slotted window, Batch batch, Rows out) {
  constexpr int64_t RUN_ROWS = 32, RUN_WIDTH = 1024;
  const int64_t width = window.width, parts = max<int64_t>(1, RUN_WIDTH / width),
                pieces = ceil_div(window.parts, parts);
  run_tasks(pool, ceil_div(x.count, RUN_ROWS) * pieces, [&](int64_t task, char* scratch) {
    const int64_t first_row = task / pieces * RUN_ROWS, first_part = task % pieces * parts;
    const int64_t end_part = min(window.parts, first_part + parts), channels = (end_part - first_part) * width;
    float* const ring = thread_scratch(scratch).take<float>(taps.count * channels);
    for (int64_t row = first_row; row < min(x.count, first_row + RUN_ROWS); ++row) {
      const Span& span = batch.span(row);
      const int64_t position = batch.position(row), reach = min(taps.count, position + 1);
      const int64_t unread = row == first_row || row == span.first_row ? reach : 1;
      const float *inputs[MAX_TAPS], *weights[MAX_TAPS];
      for (int64_t back = 0; back < reach; ++back) {
        float* kept = ring + (position - back) % taps.count * channels;
        inputs[back] = kept, weights[back] = taps[taps.count - 1 - back] + first_part * width;
        for (int64_t part = first_part; back < unread && part < end_part; ++part, kept += width) {
          const Recent input(x, window, batch, span, position - back, part);
          for (int64_t i = 0; i < width; i += LANES) store(kept + i, input[i]);
        }
      }
      const float* next = x[min(row + 1, x.count - 1)] + first_part * width;
      float* to = out[row] + first_part * width;
      for (int64_t i = 0; i < channels; i += LANES) {
        __builtin_prefetch(next + i);
        Floats sum{};
        for (int64_t back = 0; back < reach; ++back) sum = fma(load(inputs[back] + i), load(weights[back] + i), sum);
        store(to + i, silu(sum));
      }
    }
  });
  remember(pool, x, window, batch);
}
