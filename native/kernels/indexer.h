// The sparse-attention indexer: one key for each pool of tokens, and the choice of the best pools.

// x is [rows][key, gate]. A row that ends a pool stores the pool's key: the layer-normed keys of its tokens,
// weighed by a softmax of their gates in each channel. `gate_bias` has a row for each place in the pool.
void pool_keys(Pool& pool, Rows x, const float* norm_weight, const float* norm_bias, double eps, Rows gate_bias,
               Slotted window, Paged pooled, Batch batch) {
  const int64_t size = gate_bias.count, width = pooled.width;
  for_each(pool, x.count, 4 * width, [&](int64_t row, char* scratch) {
    const Span& span = batch.span(row);
    const int64_t end = batch.position(row) + 1, tokens = end - pooled.lag;
    if (tokens == 0 || tokens % size || !pooled.keeps(tokens / size - 1)) return;
    Workspace space = thread_scratch(scratch);
    float *keys = space.take<float>(size * width), *gates = space.take<float>(size * width);
    for (int64_t j = 0; j < size; ++j) {
      const Recent key(x, window, batch, span, end - size + j, 0), gate(x, window, batch, span, end - size + j, 1);
      float* normed = keys + j * width;
      for (int64_t i = 0; i < width; i += LANES) {
        store(normed + i, key[i]);
        store(gates + j * width + i, gate[i] + load(gate_bias[j] + i));
      }
      centre(normed, width);
      normalize(normed, norm_weight, width, eps, normed);
    }
    for (int64_t i = 0; i < width; i += LANES) {
      Floats peak = splat(-INF), total{}, sum{};
      for (int64_t j = 0; j < size; ++j) peak = max(load(gates + j * width + i), peak);
      for (int64_t j = 0; j < size; ++j) {
        const Floats weight = exp(load(gates + j * width + i) - peak);
        total += weight;
        sum = fma(weight, load(keys + j * width + i) + load(norm_bias + i), sum);
      }
      store(keys + i, sum / total);
    }
    encode_entry(pooled.format, keys, width, keys, pooled.entry(batch, span, 0, tokens / size - 1));
  });
  remember(pool, x, window, batch);
}

// The best `budget` pools offered so far, in the order offered. Of equal scores the earliest wins.
//
// Pools gather until there is no room, and then the worse are dropped. That raises the score needed to get in, so in
// a long context nearly every pool is turned away by one comparison, and no row's scores are ever held whole.
class BestPools {
 public:
  static int64_t capacity(int64_t budget) { return round_up(3 * budget, STRIP); }

  BestPools() = default;
  BestPools(int64_t budget, Workspace& space)
      : budget_(budget), scores_(space.take<float>(capacity(budget))), pools_(space.take<int32_t>(capacity(budget))) {}

  INLINE void offer(float score, int64_t pool) {
    if (score <= cut_) return;
    scores_[count_] = score, pools_[count_] = int32_t(pool);
    if (++count_ == capacity(budget_)) keep_best();
  }

  // A panel of scores, of which the first `count` are real.
  INLINE void offer_panel(const float* scores, int64_t first_pool, int64_t count) {
    uint64_t passing = 0;
    for (int i = 0; i < PANEL; i += LANES) passing |= lanes_above(load(scores + i), splat(cut_)) << i;
    for (; passing; passing &= passing - 1)
      if (const int j = __builtin_ctzll(passing); j < count) offer(scores[j], first_pool + j);
  }

  // Writes `budget` pools, and their scores unless those are null; any that are lacking score -INF.
  void write(int32_t* pools, float* scores) {
    keep_best();
    for (int64_t i = 0; i < budget_; ++i) {
      pools[i] = i < count_ ? pools_[i] : 0;
      if (scores) scores[i] = i < count_ ? scores_[i] : -INF;
    }
  }

 private:
  void keep_best() {
    if (count_ <= budget_) return;
    const int64_t count = count_, padded = round_up(count, LANES);
    for (int64_t i = count; i < padded; ++i) scores_[i] = -INF;
    const float cut = kth_largest(scores_, padded, budget_);
    int64_t ties = budget_, kept = 0;
    for (int64_t i = 0; i < count; ++i) ties -= scores_[i] > cut;
    for (int64_t i = 0; i < count; ++i) {
      const float score = scores_[i];
      scores_[kept] = score, pools_[kept] = pools_[i];
      kept += (score > cut) | (score == cut && ties-- > 0);
    }
    count_ = kept, cut_ = cut;
  }

  int64_t budget_ = 0, count_ = 0;
  float cut_ = -INF, *scores_ = nullptr;
  int32_t* pools_ = nullptr;
};

struct Indexing {
  Rows queries, head_weights;
  Paged pooled;
  Batch batch;
  Selection selection;
  Rows scores;  // of the chosen pools, if they are wanted

  int64_t position(int64_t row) const { return batch.position(row) - pooled.lag; }
  // Until they are written, pools are numbered among those that this rank keeps.
  int64_t pools(int64_t row) const { return pooled.kept_before((position(row) + 1) / selection.pool_size); }
  const char* key(int64_t row, int64_t pool) const {
    return pooled.entry(batch, batch.span(row), 0, pooled.kept(pool));
  }

  void write(int64_t row, BestPools& best) const {
    int32_t* chosen = selection.pools[row];
    best.write(chosen, scores.data ? scores[row] : nullptr);
    for (int64_t i = 0; pooled.stripe_bits && i < selection.pools.width; ++i)
      chosen[i] = int32_t(pooled.kept(chosen[i]));
  }
};

constexpr int INDEXER_ROWS = 32;

// Offers pools `first` to `end` to each of `rows` consecutive rows of one span. A pool's score is the sum over heads of
// weight * ReLU(query . key). Unless the cache is float32, both sides are rounded to BF16, on every instruction set.
// The keys are turned into strips, a pool to a lane, so the sum over heads never crosses lanes.
template <Format OPERAND>
void score_pools(const Indexing& call, int64_t first_row, int64_t rows, int64_t first, int64_t end, BestPools* best,
                 Workspace space) {
  using Dot = std::conditional_t<OPERAND == BFLOAT16, Bf16Dot, FloatDot>;
  const Format stored = call.pooled.format, rounding = stored == FLOAT32 ? FLOAT32 : BFLOAT16;
  const int64_t width = call.pooled.width, heads = call.head_weights.width, bytes = width * bytes_of(OPERAND);
  // Rows are padded to whole vectors, for the transposition.
  const int64_t lines = bytes / 4, padded_lines = round_up(lines, LANES);
  char *queries = space.take<char>(rows * heads * bytes),
       *strips = space.take<char>(PANEL_STRIPS * padded_lines * LINE);
  float* staging = space.take<float>(LANES * width);
  for (int64_t q = 0; q < rows * heads; ++q) {
    change_basis(stored, call.queries[first_row + q / heads] + q % heads * width, width, 1.0f, staging);
    for (int64_t i = 0; i < width; i += LANES)
      store_as(OPERAND, queries + q * bytes, i, rounded_as(rounding, load(staging + i)));
  }
  for (; first < end; first += PANEL) {
    for (int64_t j = 0; j < PANEL; j += LANES) {
      const char* keys[LANES];
      for (int lane = 0; lane < LANES; ++lane) {
        char* own = reinterpret_cast<char*>(staging + lane * width);
        const char* entry = call.key(first_row, min(first + j + lane, end - 1));
        if (first + PANEL + j + lane < end)
          prefetch(call.key(first_row, first + PANEL + j + lane), entry_bytes(stored, width));
        keys[lane] = entry_as<OPERAND>(stored, entry, width, own);
        if (keys[lane] != own && lines < padded_lines)
          keys[lane] = static_cast<char*>(__builtin_memcpy(own, entry, bytes));
      }
      for (int64_t line = 0; line < lines; line += LANES) {
        Floats square[LANES];
        for (int lane = 0; lane < LANES; ++lane) square[lane] = load(keys[lane] + 4 * line);
        transpose(square);
        char* to = strips + (j / STRIP * padded_lines + line) * LINE + j % STRIP * 4;
        for (int l = 0; l < LANES; ++l)
          store(to + l * LINE, OPERAND == FLOAT32 ? rounded_as(rounding, square[l]) : square[l]);
      }
    }
    Floats sums[PANEL / LANES] = {};
    int64_t row = 0, head = 0;
    for_each_tile(rows * heads, [&](int64_t first_query, int64_t height) {
      alignas(64) float products[TILE_ROWS][PANEL];
      const char* tile_rows[TILE_ROWS];
      for (int64_t r = 0; r < height; ++r) tile_rows[r] = queries + (first_query + r) * bytes;
      multiply_panel<Dot>({tile_rows, 4, strips, padded_lines * LINE, lines, products[0], nullptr, 0}, height,
                          PANEL_STRIPS);
      for (int64_t r = 0; r < height; ++r) {
        const Floats weight = splat(call.head_weights[first_row + row][head]);
        for (int v = 0; v < PANEL / LANES; ++v)
          sums[v] = fma(max(load(products[r] + v * LANES), Floats{}), weight, sums[v]);
        if (++head < heads) continue;
        // A NaN ranks last, so that it cannot leave the selection short.
        for (int v = 0; v < PANEL / LANES; ++v)
          store(products[r] + v * LANES, max(sums[v], splat(-1e30f))), sums[v] = Floats{};
        const int64_t complete = first + PANEL + INDEXER_ROWS < end ? end : min(end, call.pools(first_row + row));
        best[row++].offer_panel(products[r], first, min<int64_t>(PANEL, complete - first));
        head = 0;
      }
    });
  }
}

// Rows whose complete pools all fit the budget attend densely, and their part of the selection is not written.
void select_pools(Pool& pool, Indexing call, Workspace workspace) {
  const Batch& batch = call.batch;
  const int64_t budget = call.selection.pools.width;
  // Runs of rows share the work of turning keys into strips. Their queries and pools fill half a thread's scratch at
  // most.
  const int64_t row_bytes = 4 * call.queries.width + 8 * BestPools::capacity(budget);
  const int64_t most_rows = max<int64_t>(1, min<int64_t>(INDEXER_ROWS, THREAD_SCRATCH_BYTES / 2 / row_bytes));
  struct Run {
    int32_t first_row, rows;
  }* runs = workspace.take<Run>(batch.rows);
  int64_t run_count = 0, longest_run = 0, most_pools = 0;
  for (int64_t row = 0; row < batch.rows; ++row) {
    if (!call.selection.is_sparse(call.position(row))) continue;
    const bool joins = row != batch.span(row).first_row && call.selection.is_sparse(call.position(row - 1));
    if (!joins || runs[run_count - 1].rows == most_rows) runs[run_count++] = {int32_t(row), 0};
    longest_run = max<int64_t>(longest_run, ++runs[run_count - 1].rows);
    most_pools = max(most_pools, call.pools(row));
  }
  if (run_count == 0) return;

  // With few runs, each one's pools are cut into ranges too. The best of all is the best of the ranges' best.
  const int64_t places = run_count * longest_run * budget;
  const int64_t ranges = max<int64_t>(
      1, min(min(ceil_div(pool.threads, run_count), most_pools / (2 * budget)), workspace.bytes / (9 * places)));
  float* scores = ranges > 1 ? workspace.take<float>(ranges * places) : nullptr;
  int32_t* pools = ranges > 1 ? workspace.take<int32_t>(ranges * places) : nullptr;
  run_tasks(pool, run_count * ranges, [&](int64_t task, char* scratch) {
    const Run run = runs[task / ranges];
    const int64_t range = task % ranges, all = call.pools(run.first_row + run.rows - 1);
    Workspace space = thread_scratch(scratch);
    BestPools best[INDEXER_ROWS];
    for (int64_t r = 0; r < run.rows; ++r) best[r] = BestPools(budget, space);
    const auto score = BF16_DOT && call.pooled.format != FLOAT32 ? score_pools < BF16_DOT ? BFLOAT16 : FLOAT32 >
                                                                 : score_pools<FLOAT32>;
    score(call, run.first_row, run.rows, all * range / ranges, all * (range + 1) / ranges, best, space);
    for (int64_t r = 0; r < run.rows; ++r) {
      const int64_t place = ((task / ranges * longest_run + r) * ranges + range) * budget;
      if (ranges > 1) best[r].write(pools + place, scores + place);
      else call.write(run.first_row + r, best[r]);
    }
  });
  if (ranges == 1) return;
  run_tasks(pool, run_count * longest_run, [&](int64_t task, char* scratch) {
    const Run run = runs[task / longest_run];
    if (task % longest_run >= run.rows) return;
    Workspace space = thread_scratch(scratch);
    BestPools best(budget, space);
    for (int64_t place = task * ranges * budget; place < (task + 1) * ranges * budget; ++place)
      best.offer(scores[place], pools[place]);
    call.write(run.first_row + task % longest_run, best);
  });
}
