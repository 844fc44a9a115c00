// The sparse-attention indexer: one key for each pool of tokens, and the choice of the best pools.

// x is [rows][key, gate]. A row that ends a pool stores the pool's key: the layer-normed keys of its tokens,
// weighed by a softmax of their gates in each channel. `gate_bias` has a row for each place in the pool.
void pool_keys(Pool& pool, Rows x, const float* norm_weight, const float* norm_bias, double eps, Rows gate_bias,
               Slotted window, Paged pooled, Batch batch) {
  const int64_t size = gate_bias.count, width = pooled.width;
  for_each(pool, x.count, 4 * width, [&](int64_t row, char* scratch) {
    if ((batch.position(row) + 1) % size) return;
    Workspace space = thread_scratch(scratch);
    float *keys = space.take<float>(size * width), *gates = space.take<float>(size * width);
    for (int64_t j = 0; j < size; ++j) {
      const Recent key(x, window, batch, row, size - 1 - j, 0), gate(x, window, batch, row, size - 1 - j, 1);
      float* normed = keys + j * width;
      Floats sum{};
      for (int64_t i = 0; i < width; i += LANES) sum += key[i];
      const float mean = lane_sum(sum) / float(width);
      for (int64_t i = 0; i < width; i += LANES) {
        store(normed + i, key[i] - mean);
        store(gates + j * width + i, gate[i] + load(gate_bias[j] + i));
      }
      normalize(normed, norm_weight, width, eps, normed);
    }
    char* entry = pooled.entry(batch, batch.span(row), 0, batch.position(row) / size);
    for (int64_t i = 0; i < width; i += LANES) {
      Floats peak = splat(-INF), total{}, sum{};
      for (int64_t j = 0; j < size; ++j) peak = max(load(gates + j * width + i), peak);
      for (int64_t j = 0; j < size; ++j) {
        const Floats weight = exp(load(gates + j * width + i) - peak);
        total += weight;
        sum = fma(weight, load(keys + j * width + i) + load(norm_bias + i), sum);
      }
      store_as(pooled.format, entry, i, sum / total);
    }
  });
  remember(pool, x, window, batch);
}

// Writes the indices of the `budget` best scores in increasing order. Of equal scores the earliest wins.
INLINE void choose_best(float* scores, int64_t count, int64_t budget, int32_t* chosen) {
  const int64_t padded = round_up(count, LANES);
  for (int64_t i = count; i < padded; ++i) scores[i] = -INF;
  const float cut = kth_largest(scores, padded, budget);
  int64_t ties = budget;
  for (int64_t i = 0; i < count; ++i) ties -= scores[i] > cut;
  for (int64_t i = 0, taken = 0; i < count && taken < budget; ++i)
    if (scores[i] > cut || (scores[i] == cut && ties-- > 0)) chosen[taken++] = int32_t(i);
}

constexpr int64_t POOLS_PER_TASK = 4 * KEY_BLOCK;

// Scores pools `first` to `end` for one row: the sum over heads of weight * ReLU(query . key).
INLINE void score_pools(const float* query, const float* head_weights, int64_t heads, const Paged& pooled, const Batch& batch,
                        const Span& span, int64_t first, int64_t end, float* scores, Workspace space) {
  Queries<false> queries(heads, pooled.width, space);
  float *products = space.take<float>(KEY_BLOCK * PANEL), weights[PANEL] = {};
  for (int64_t h = 0; h < heads; ++h) queries.set(h, query + h * pooled.width, 1.0f), weights[h] = head_weights[h];
  for (; first < end; first += KEY_BLOCK) {
    const int64_t count = min<int64_t>(KEY_BLOCK, end - first);
    const char* keys[KEY_BLOCK];
    for (int64_t j = 0; j < count; ++j) keys[j] = pooled.entry(batch, span, 0, first + j);
    queries.score(keys, count, pooled.format, products);
    for (int64_t j = 0; j < count; ++j) {
      Floats sum{};
      for (int64_t h = 0; h < heads; h += LANES) sum = fma(max(load(products + j * PANEL + h), Floats{}), load(weights + h), sum);
      scores[first + j] = max(lane_sum(sum), -1e30f);  // a NaN must not leave the selection short
    }
  }
}

// Rows whose complete pools all fit the budget attend densely, and their part of the selection is not written.
void select_pools(Pool& pool, Rows queries, Rows head_weights, Paged pooled, Batch batch, Selection selection,
                  Workspace workspace) {
  const auto pools_of = [&](int64_t row) { return (batch.position(row) + 1) / selection.pool_size; };
  int32_t* sparse_rows = workspace.take<int32_t>(batch.rows);
  int64_t rows = 0, most_pools = 0;
  for (int64_t row = 0; row < batch.rows; ++row)
    if (selection.is_sparse(batch.position(row))) sparse_rows[rows++] = int32_t(row), most_pools = max(most_pools, pools_of(row));
  if (rows == 0) return;

  // Rows go in waves, so that the scores take no more memory at a million tokens than at a thousand.
  const int64_t stride = round_up(most_pools, STRIP), wave = max<int64_t>(1, min(rows, workspace.bytes / (stride * 4)));
  const int64_t ranges = ceil_div(most_pools, POOLS_PER_TASK);
  float* scores = workspace.take<float>(wave * stride);
  for (int64_t done = 0; done < rows; done += wave) {
    const int64_t count = min(wave, rows - done);
    // Rows vary fastest, so that a range of keys is read from memory once for the whole wave.
    run_tasks(pool, ranges * count, [&](int64_t task, char* scratch) {
      const int64_t row = sparse_rows[done + task % count], first = task / count * POOLS_PER_TASK;
      if (first < pools_of(row))
        score_pools(queries[row], head_weights[row], head_weights.width, pooled, batch, batch.span(row), first,
                    min(first + POOLS_PER_TASK, pools_of(row)), scores + task % count * stride, thread_scratch(scratch));
    });
    run_tasks(pool, count, [&](int64_t index, char*) {
      const int64_t row = sparse_rows[done + index];
      choose_best(scores + index * stride, pools_of(row), selection.pools.width, selection.pools[row]);
    });
  }
}
