// Quantising weights and packing them into strips, while a model loads.

// Writes rows of a checkpoint's weight into one group of a matrix. Row i becomes output channel channels[i].
void pack_rows(ThreadPool& thread_pool, RowsOf<char> source, Format format, const int64_t* channels, int64_t group,
               Matrix matrix) {
  run_tasks(thread_pool, ceil_div(source.count, STRIP), [&](int64_t task, char* scratch) {
    Workspace arena = thread_scratch(scratch);
    float* row = arena.allocate<float>(matrix.columns);
    char* packed = arena.allocate<char>(matrix.lines() * 4);
    char* integers = matrix.storage == INT4 ? arena.allocate<char>(matrix.columns) : packed;
    for (int64_t r = task * STRIP; r < min(source.count, (task + 1) * STRIP); ++r) {
      for (int64_t i = 0; i < matrix.columns; i += LANES) store(row + i, load_as(format, source[r], i));
      if (matrix.precision == INT8) {
        const int64_t channel = matrix.channel(group, 0) + channels[r];
        // Weights and activations are both rotated, which multiplies their product by the Hadamard size.
        matrix.scales[channel] = quantize_row(row, matrix.columns, 0, row, integers) / hadamard_size(matrix.columns);
        if (matrix.storage == INT4) quantize_row_int4(integers, matrix.columns, packed);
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
