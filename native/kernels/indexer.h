// The indexer of sparse attention. It caches one pooled key for each pool of consecutive tokens, and selects the top-k
// pools for each query.

// x is [rows][key, gate]. A row that completes a pool stores the pooled key: the layer-normed keys of the pool's
// tokens, weighted in each channel by a softmax of their gates. `gate_bias` is [tokens in a pool][width].
void pool_keys(ThreadPool& thread_pool, Rows x, const float* norm_weight, const float* norm_bias, double eps,
               Rows gate_bias, SlotState window, PagedCache pooled, Batch batch) {
  const int64_t size = gate_bias.count;
  const int64_t width = pooled.width;
  for_each(thread_pool, x.count, 4 * width, [&](int64_t row, char* scratch) {
    const Span& span = batch.span(row);
    const int64_t end = batch.position(row) + 1;
    const int64_t tokens = end - pooled.lag;
    if (tokens == 0 || tokens % size || !pooled.owns(tokens / size - 1)) return;
    Workspace arena = thread_scratch(scratch);
    float* keys = arena.allocate<float>(size * width);
    float* gates = arena.allocate<float>(size * width);
    for (int64_t j = 0; j < size; ++j) {
      const WindowRow key(x, window, batch, span, end - size + j, 0);
      const WindowRow gate(x, window, batch, span, end - size + j, 1);
      float* normed = keys + j * width;
      for (int64_t i = 0; i < width; i += LANES) {
        store(normed + i, key[i]);
        store(gates + j * width + i, gate[i] + load(gate_bias[j] + i));
      }
      subtract_mean(normed, width);
      normalize(normed, norm_weight, width, eps, normed);
    }
    for (int64_t i = 0; i < width; i += LANES) {
      Floats max_gate = splat(-INF);
      Floats sum_exp{};
      Floats sum{};
      for (int64_t j = 0; j < size; ++j) max_gate = max(load(gates + j * width + i), max_gate);
      for (int64_t j = 0; j < size; ++j) {
        const Floats weight = exp(load(gates + j * width + i) - max_gate);
        sum_exp += weight;
        sum = fma(weight, load(keys + j * width + i) + load(norm_bias + i), sum);
      }
      store(keys + i, sum / sum_exp);
    }
    encode_entry(pooled.format, keys, width, keys, pooled.entry(batch, span, 0, tokens / size - 1));
  });
  remember(thread_pool, x, window, batch);
}

// A row that completes a pool stores the mean of the pool's `size` keys, normed and then rotated by the angles of the
// pool's first token.
void pool_mean_keys(ThreadPool& thread_pool, Rows keys, Rows angles, const float* norm_weight, double eps, int64_t size,
                    SlotState key_window, SlotState angle_window, PagedCache pooled, Batch batch) {
  const int64_t width = pooled.width;
  for_each(thread_pool, keys.count, 2 * width, [&](int64_t row, char* scratch) {
    const Span& span = batch.span(row);
    const int64_t end = batch.position(row) + 1;
    const int64_t tokens = end - pooled.lag;
    if (tokens == 0 || tokens % size || !pooled.owns(tokens / size - 1)) return;
    float* mean = thread_scratch(scratch).allocate<float>(width);
    __builtin_memset(mean, 0, 4 * width);
    for (int64_t position = end - size; position < end; ++position) {
      const WindowRow key(keys, key_window, batch, span, position, 0);
      for (int64_t i = 0; i < width; i += LANES) store(mean + i, load(mean + i) + key[i] / float(size));
    }
    normalize(mean, norm_weight, width, eps, mean);
    // The angles' window is float32, so its rows can be read as they are.
    const WindowRow first_angles(angles, angle_window, batch, span, end - size, 0);
    rotate_head(mean, reinterpret_cast<const float*>(first_angles.data), angles.width / 2);
    encode_entry(pooled.format, mean, width, mean, pooled.entry(batch, span, 0, tokens / size - 1));
  });
  remember(thread_pool, keys, key_window, batch);
  remember(thread_pool, angles, angle_window, batch);
}

// A streaming top-k: the best `budget` pools pushed so far, in the order in which they were pushed. Of equal scores,
// the earliest wins.
//
// Candidates collect until the buffer is full, and then all but the best are dropped. That raises the threshold for new
// candidates. So in a long context nearly every pool is rejected by one comparison, and a row's scores are never all in
// memory at once.
class TopKPools {
 public:
  static int64_t capacity(int64_t budget) { return round_up(3 * budget, STRIP); }

  TopKPools() = default;
  TopKPools(int64_t budget, Workspace& arena)
      : budget_(budget),
        scores_(arena.allocate<float>(capacity(budget))),
        pools_(arena.allocate<int32_t>(capacity(budget))) {}

  INLINE void push(float score, int64_t pool_index) {
    if (score <= threshold_) return;
    scores_[count_] = score;
    pools_[count_] = int32_t(pool_index);
    if (++count_ == capacity(budget_)) prune();
  }

  // Pushes the first `count` of PANEL scores, which belong to consecutive pools from `first_pool` on.
  INLINE void push_panel(const float* scores, int64_t first_pool, int64_t count) {
    uint64_t candidates = 0;
    for (int i = 0; i < PANEL; i += LANES) candidates |= mask_of_lanes_above(load(scores + i), splat(threshold_)) << i;
    for (; candidates; candidates &= candidates - 1)
      if (const int j = __builtin_ctzll(candidates); j < count) push(scores[j], first_pool + j);
  }

  // Writes `budget` pools, and their scores unless `scores` is null. If there are too few, the rest are pool 0 with a
  // score of -INF.
  void write(int32_t* pools, float* scores) {
    prune();
    for (int64_t i = 0; i < budget_; ++i) {
      pools[i] = i < count_ ? pools_[i] : 0;
      if (scores) scores[i] = i < count_ ? scores_[i] : -INF;
    }
  }

 private:
  void prune() {
    if (count_ <= budget_) return;
    const int64_t count = count_;
    const int64_t padded = round_up(count, LANES);
    for (int64_t i = count; i < padded; ++i) scores_[i] = -INF;
    const float threshold = kth_largest(scores_, padded, budget_);
    // Scores above the threshold all stay. `ties` counts how many of those that equal it may stay too.
    int64_t ties = budget_;
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) ties -= scores_[i] > threshold;
    // This loop compacts without branching: it always copies a candidate, and moves on only if the candidate stays.
    for (int64_t i = 0; i < count; ++i) {
      const float score = scores_[i];
      scores_[kept] = score;
      pools_[kept] = pools_[i];
      kept += (score > threshold) | (score == threshold && ties-- > 0);
    }
    count_ = kept;
    threshold_ = threshold;
  }

  int64_t budget_ = 0;
  int64_t count_ = 0;
  float threshold_ = -INF;
  float* scores_ = nullptr;
  int32_t* pools_ = nullptr;
};

struct IndexerArguments {
  Rows queries;
  Rows head_weights;
  PagedCache pooled;
  Batch batch;
  Selection selection;
  Rows scores;  // Receives the selected pools' scores, unless its data is null.

  int64_t position(int64_t row) const { return batch.position(row) - pooled.lag; }
  // Returns how many of a row's complete pools this rank owns. Under DCP, pools are numbered among those that this rank
  // owns, until `write` converts the numbers.
  int64_t pools(int64_t row) const { return pooled.num_owned_before((position(row) + 1) / selection.pool_size); }
  const char* key(int64_t row, int64_t pool_index) const {
    return pooled.entry(batch, batch.span(row), 0, pooled.owned_index(pool_index));
  }

  void write(int64_t row, TopKPools& top_k) const {
    int32_t* chosen = selection.pools[row];
    top_k.write(chosen, scores.data ? scores[row] : nullptr);
    for (int64_t i = 0; pooled.dcp_bits && i < selection.pools.width; ++i)
      chosen[i] = int32_t(pooled.owned_index(chosen[i]));
  }
};

// One task scores the pools for at most this many rows.
constexpr int INDEXER_ROWS = 32;

// Scores pools `first` to `end` for `rows` consecutive rows of one span, and pushes them to each row's top-k. A pool's
// score is the sum over heads of weight * ReLU(query . key). Unless the cache is float32, queries and keys are rounded
// to BF16, on every instruction set. The keys are transposed into strips, with one pool in each lane, so the sum over
// heads never crosses lanes.
template <Format OPERAND>
void score_pools(const IndexerArguments& args, int64_t first_row, int64_t rows, int64_t first, int64_t end,
                 TopKPools* top_k, Workspace arena) {
  using Dot = std::conditional_t<OPERAND == BFLOAT16, Bf16Dot, FloatDot>;
  const Format stored = args.pooled.format;
  const Format rounding = stored == FLOAT32 ? FLOAT32 : BFLOAT16;
  const int64_t width = args.pooled.width;
  const int64_t heads = args.head_weights.width;
  const int64_t bytes = width * bytes_of(OPERAND);
  // Keys are padded to whole vectors, because they are transposed LANES by LANES.
  const int64_t lines = bytes / 4;
  const int64_t padded_lines = round_up(lines, LANES);
  char* queries = arena.allocate<char>(rows * heads * bytes);
  char* strips = arena.allocate<char>(PANEL_STRIPS * padded_lines * LINE);
  float* staging = arena.allocate<float>(LANES * width);
  for (int64_t q = 0; q < rows * heads; ++q) {
    change_basis(stored, args.queries[first_row + q / heads] + q % heads * width, width, 1.0f, staging);
    for (int64_t i = 0; i < width; i += LANES)
      store_as(OPERAND, queries + q * bytes, i, rounded_as(rounding, load(staging + i)));
  }
  for (; first < end; first += PANEL) {
    for (int64_t j = 0; j < PANEL; j += LANES) {
      const char* keys[LANES];
      for (int lane = 0; lane < LANES; ++lane) {
        char* buffer = reinterpret_cast<char*>(staging + lane * width);
        const char* entry = args.key(first_row, min(first + j + lane, end - 1));
        if (first + PANEL + j + lane < end)
          prefetch(args.key(first_row, first + PANEL + j + lane), entry_bytes(stored, width));
        keys[lane] = entry_as<OPERAND>(stored, entry, width, buffer);
        if (keys[lane] != buffer && lines < padded_lines)
          keys[lane] = static_cast<char*>(__builtin_memcpy(buffer, entry, bytes));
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
    int64_t row = 0;
    int64_t head = 0;
    for_each_tile(rows * heads, [&](int64_t first_query, int64_t height) {
      alignas(64) float products[TILE_ROWS][PANEL];
      const char* tile_rows[TILE_ROWS];
      for (int64_t r = 0; r < height; ++r) tile_rows[r] = queries + (first_query + r) * bytes;
      multiply_panel<Dot>({tile_rows, 4, strips, padded_lines * LINE, lines, products[0], nullptr, 0}, height,
                          PANEL_STRIPS);
      for (int64_t r = 0; r < height; ++r) {
        const Floats weight = splat(args.head_weights[first_row + row][head]);
        for (int v = 0; v < PANEL / LANES; ++v)
          sums[v] = fma(max(load(products[r] + v * LANES), Floats{}), weight, sums[v]);
        if (++head < heads) continue;
        // A NaN score becomes the lowest finite one, so that the selection always has `budget` pools.
        for (int v = 0; v < PANEL / LANES; ++v) {
          store(products[r] + v * LANES, max(sums[v], splat(-1e30f)));
          sums[v] = Floats{};
        }
        const int64_t complete = first + PANEL + INDEXER_ROWS < end ? end : min(end, args.pools(first_row + row));
        top_k[row++].push_panel(products[r], first, min<int64_t>(PANEL, complete - first));
        head = 0;
      }
    });
  }
}

// Selects the top-k pools for each row. A row with no more complete pools than the budget attends densely, and its part
// of the selection is not written.
void select_pools(ThreadPool& thread_pool, IndexerArguments args, Workspace workspace) {
  const Batch& batch = args.batch;
  const int64_t budget = args.selection.pools.width;
  // A run of consecutive rows shares the work of transposing the keys. Its queries and candidates may fill at most half
  // of a thread's scratch memory.
  const int64_t row_bytes = 4 * args.queries.width + 8 * TopKPools::capacity(budget);
  const int64_t max_rows = max<int64_t>(1, min<int64_t>(INDEXER_ROWS, THREAD_SCRATCH_BYTES / 2 / row_bytes));
  struct RowRun {
    int32_t first_row;
    int32_t rows;
  };
  RowRun* runs = workspace.allocate<RowRun>(batch.rows);
  int64_t run_count = 0;
  int64_t longest_run = 0;
  int64_t max_pools = 0;
  for (int64_t row = 0; row < batch.rows; ++row) {
    if (!args.selection.is_sparse(args.position(row))) continue;
    const bool extends_run = row != batch.span(row).first_row && args.selection.is_sparse(args.position(row - 1));
    if (!extends_run || runs[run_count - 1].rows == max_rows) runs[run_count++] = {int32_t(row), 0};
    longest_run = max<int64_t>(longest_run, ++runs[run_count - 1].rows);
    max_pools = max(max_pools, args.pools(row));
  }
  if (run_count == 0) return;

  // With fewer runs than threads, each run's pools are also cut into ranges. The top-k of all pools is then the top-k
  // of the ranges' top-k.
  const int64_t max_panels = ceil_div(max_pools, PANEL);
  const int64_t ranges = max<int64_t>(1, min(min(ceil_div(thread_pool.threads, run_count), max_panels),
                                             workspace.bytes / (9 * run_count * longest_run * budget)));
  // A range has whole panels. If those have fewer pools than the budget, it passes on all of them.
  const int64_t kept = ranges > 1 ? min(budget, ceil_div(max_panels, ranges) * PANEL) : budget;
  const int64_t results_per_range = run_count * longest_run * kept;
  float* scores = ranges > 1 ? workspace.allocate<float>(ranges * results_per_range) : nullptr;
  int32_t* pools = ranges > 1 ? workspace.allocate<int32_t>(ranges * results_per_range) : nullptr;
  run_tasks(thread_pool, run_count * ranges, [&](int64_t task, char* scratch) {
    const RowRun run = runs[task / ranges];
    const int64_t range = task % ranges;
    const int64_t num_pools = args.pools(run.first_row + run.rows - 1);
    Workspace arena = thread_scratch(scratch);
    TopKPools top_k[INDEXER_ROWS];
    for (int64_t r = 0; r < run.rows; ++r) top_k[r] = TopKPools(kept, arena);
    constexpr Format OPERAND = BF16_DOT ? BFLOAT16 : FLOAT32;
    const auto score = BF16_DOT && args.pooled.format != FLOAT32 ? score_pools<OPERAND> : score_pools<FLOAT32>;
    const auto start_of = [&](int64_t index) {
      return min(num_pools, ceil_div(num_pools, PANEL) * index / ranges * PANEL);
    };
    score(args, run.first_row, run.rows, start_of(range), start_of(range + 1), top_k, arena);
    for (int64_t r = 0; r < run.rows; ++r) {
      const int64_t offset = ((task / ranges * longest_run + r) * ranges + range) * kept;
      if (ranges > 1) top_k[r].write(pools + offset, scores + offset);
      else args.write(run.first_row + r, top_k[r]);
    }
  });
  if (ranges == 1) return;
  run_tasks(thread_pool, run_count * longest_run, [&](int64_t task, char* scratch) {
    const RowRun run = runs[task / longest_run];
    if (task % longest_run >= run.rows) return;
    Workspace arena = thread_scratch(scratch);
    TopKPools top_k(budget, arena);
    for (int64_t offset = task * ranges * kept; offset < (task + 1) * ranges * kept; ++offset)
      top_k.push(scores[offset], pools[offset]);
    args.write(run.first_row + task % longest_run, top_k);
  });
}
