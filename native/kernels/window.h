// Windows, and the kernels that read them. A window holds the last few rows of a sequence in a circular buffer that is
// indexed by position. The short convolution's state is one.

// One part of the row at some position. Whether the row comes from this step's input or from the window, it is read in
// the window's number format, so that results do not depend on where a step begins.
struct WindowRow {
  const char* data;
  Format source;
  Format format;

  WindowRow() = default;
  INLINE WindowRow(const Rows& x, const SlotState& window, const Batch& batch, const Span& span, int64_t position,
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

// Stores one part of a span's last rows in its window. Each of its snapshots gets the rows before its own position.
void remember_part(const Rows& x, const SlotState& window, const Batch& batch, const Span& span, int64_t part) {
  const auto write = [&](const Span& target, int64_t earliest) {
    for (int64_t position = max(earliest, target.end() - window.entries); position < target.end(); ++position) {
      const WindowRow row(x, window, batch, span, position, part);
      char* entry = window.entry(batch, target, part, position % window.entries);
      for (int64_t i = 0; i < window.width; i += LANES) store_as(window.format, entry, i, row[i]);
    }
  };
  for (int64_t snapshot_index = 0; snapshot_index < span.num_snapshots; ++snapshot_index)
    write(batch.snapshot(span, snapshot_index), 0);
  write(span, span.start);
}

// Stores each span's last rows in its window, and in those of its snapshots.
void remember(ThreadPool& thread_pool, Rows x, SlotState window, Batch batch) {
  for_each_part(thread_pool, batch.span_count(), window.parts, window.width,
                [&](int64_t index, int64_t part) { remember_part(x, window, batch, batch.spans[index], part); });
}

// Writes the row that precedes each row in its sequence. Position 0 gets zeros.
void previous_rows(ThreadPool& thread_pool, Rows x, SlotState window, Batch batch, Rows out) {
  for_each_part(thread_pool, out.count, window.parts, window.width, [&](int64_t row, int64_t part) {
    float* to = out[row] + part * window.width;
    if (batch.position(row) == 0) {
      __builtin_memset(to, 0, window.width * 4);
      return;
    }
    const WindowRow previous(x, window, batch, batch.span(row), batch.position(row) - 1, part);
    for (int64_t i = 0; i < window.width; i += LANES) store(to + i, previous[i]);
  });
}

// Computes M-RoPE positions. Each row gets its token's position on each axis, and then the position counter after that
// token. A text token is at the counter on every axis, and advances it by one. An image's tokens are negative, and
// `input_positions` has their offsets from the counter.
void place_tokens(ThreadPool& thread_pool, const int32_t* tokens, Rows input_positions, SlotState window, Batch batch,
                  Rows out) {
  const int64_t axes = input_positions.width - 1;
  float count = 0;
  for (int64_t row = 0; row < out.count; ++row) {
    if (const Span& span = batch.span(row); row == span.first_row)
      count = span.start ? load<float>(window.entry(batch, span, 0, (span.start - 1) % window.entries) + 4 * axes) : 0;
    __builtin_memset(out[row], 0, out.width * 4);
    for (int64_t i = 0; i <= axes; ++i)
      out[row][i] = count + (tokens[row] < 0 ? input_positions[row][i] : float(i == axes));
    count = out[row][axes];
  }
  remember(thread_pool, out, window, batch);
}

// Writes each row's token id, and then the ids before it in its sequence, the nearest first. The other columns are -1.
// An image's tokens are stored as their complements.
void token_history(ThreadPool& thread_pool, const int32_t* tokens, int64_t lookback, SlotState window, Batch batch,
                   Rows out) {
  for (int64_t row = 0; row < out.count; ++row) {
    const Span& span = batch.span(row);
    for (int64_t i = 0; i < out.width; ++i) out[row][i] = -1;
    out[row][0] = float(tokens[row] < 0 ? ~tokens[row] : tokens[row]);
    for (int64_t back = 1; back <= min(lookback, batch.position(row)); ++back)
      out[row][back] = load<float>(WindowRow(out, window, batch, span, batch.position(row) - back, 0).data);
  }
  remember(thread_pool, out, window, batch);
}

constexpr int MAX_TAPS = 16;

// Writes SiLU of the sum of `count` inputs times their weights, and prefetches `next`. SiLU is a long chain of
// dependent operations, so it has a short loop of its own, of which the CPU can overlap more iterations.
template <class Count>
INLINE void convolve_row(const float* const* inputs, const float* const* weights, Count count, int64_t channels,
                         const float* next, float* __restrict out) {
  for (int64_t i = 0; i < channels; i += LANES) {
    Floats sum{};
    for (int64_t back = 0; back < count; ++back) sum = fma(load(inputs[back] + i), load(weights[back] + i), sum);
    store(out + i, sum);
  }
  for (int64_t i = 0; i < channels; i += LANES) {
    __builtin_prefetch(next + i);
    store(out + i, silu(load(out + i)));
  }
}

// Computes SiLU of a causal depthwise convolution (causal_conv1d). `taps` is [taps][channels], with the current row's
// tap last.
//
// A task handles consecutive rows of some of the parts. It keeps their latest inputs in a circular buffer, so each
// input is read and rounded once, and all that a row needs is in the L1 cache.
void short_conv(ThreadPool& thread_pool, Rows x, Rows taps, SlotState window, Batch batch, Rows out) {
  constexpr int64_t TASK_ROWS = 32;
  constexpr int64_t TASK_WIDTH = 1024;
  const int64_t width = window.width;
  const int64_t row_slices = ceil_div(x.count, TASK_ROWS);
  const int64_t parts =
      max<int64_t>(1, min(TASK_WIDTH / width, ceil_div(row_slices * window.parts, thread_pool.threads)));
  const int64_t pieces = ceil_div(window.parts, parts);
  run_tasks(thread_pool, row_slices * pieces, [&](int64_t task, char* scratch) {
    const int64_t first_row = task / pieces * TASK_ROWS;
    const int64_t first_part = task % pieces * parts;
    const int64_t end_part = min(window.parts, first_part + parts);
    const int64_t channels = (end_part - first_part) * width;
    float* const recent_inputs = thread_scratch(scratch).allocate<float>(taps.count * channels);
    for (int64_t row = first_row; row < min(x.count, first_row + TASK_ROWS); ++row) {
      const Span& span = batch.span(row);
      const int64_t position = batch.position(row);
      const int64_t num_inputs = min(taps.count, position + 1);
      const int64_t num_to_load = row == first_row || row == span.first_row ? num_inputs : 1;
      const float* inputs[MAX_TAPS];
      const float* weights[MAX_TAPS];
      for (int64_t back = 0; back < num_inputs; ++back) {
        float* cached = recent_inputs + (position - back) % taps.count * channels;
        inputs[back] = cached;
        weights[back] = taps[taps.count - 1 - back] + first_part * width;
        for (int64_t part = first_part; back < num_to_load && part < end_part; ++part, cached += width) {
          const WindowRow input(x, window, batch, span, position - back, part);
          for (int64_t i = 0, end = width; i < end; i += LANES) store(cached + i, input[i]);
        }
      }
      const float* next = x[min(row + 1, x.count - 1)] + first_part * width;
      float* to = out[row] + first_part * width;
      // The usual number of taps is a constant here, so that their loop unrolls and their addresses stay in registers.
      if (num_inputs == 4) convolve_row(inputs, weights, std::integral_constant<int64_t, 4>(), channels, next, to);
      else convolve_row(inputs, weights, num_inputs, channels, next, to);
    }
    // With one slice of rows, no other task reads these parts of the window, so they need no job of their own.
    for (int64_t index = 0; row_slices == 1 && index < batch.span_count(); ++index)
      for (int64_t part = first_part; part < end_part; ++part)
        remember_part(x, window, batch, batch.spans[index], part);
  });
  if (row_slices > 1) remember(thread_pool, x, window, batch);
}
