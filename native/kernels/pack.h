// Packing weights at load.

// Writes rows of a checkpoint into a matrix. Row i goes to channel channels[i] of the group.
void pack_rows(Pool& pool, RowsOf<char> source, Format format, const int64_t* channels, int64_t group, Matrix matrix) {
  run_tasks(pool, ceil_div(source.count, STRIP), [&](int64_t task, char* scratch) {
    Workspace space = thread_scratch(scratch);
    float* row = space.take<float>(matrix.columns);
    char* packed = space.take<char>(matrix.lines() * 4);
    char* integers = matrix.storage == INT4 ? space.take<char>(matrix.columns) : packed;
    for (int64_t r = task * STRIP; r < min(source.count, (task + 1) * STRIP); ++r) {
      for (int64_t i = 0; i < matrix.columns; i += LANES) store(row + i, load_as(format, source[r], i));
      if (matrix.precision == INT8) {
        const int64_t channel = matrix.channel(group, 0) + channels[r];
        // Both sides of the product are rotated, which multiplies it by the block's width.
        matrix.scales[channel] = quantize_row(row, matrix.columns, 0, row, integers) / rotation_of(matrix.columns);
        if (matrix.storage == INT4) shorten_row(integers, matrix.columns, packed);
        int32_t sum = 0;
        for (int64_t i = 0; i < matrix.columns; ++i) sum += int8_t(integers[i]);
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
