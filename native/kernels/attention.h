// Paged attention, grouped-query (GQA) or latent (MLA), over all earlier tokens or over the pools of tokens that the
// indexer selected.
//
// A query's keys are cut into partitions of PARTITION_KEYS, counted from its first key. Each partition gives a partial
// softmax, and these are merged in order, as in an online softmax. Whether one task does all of that for many queries
// (prefill), or the partitions are spread over threads (split-KV decode), the arithmetic is the same.

// Writes each row of x, [rows][parts * width], to the KV cache at the row's position.
void store_entries(ThreadPool& thread_pool, Rows x, PagedCache cache, Batch batch) {
  for_each(thread_pool, x.count * cache.parts, cache.width, [&](int64_t index, char* scratch) {
    const int64_t row = index / cache.parts;
    const int64_t part = index % cache.parts;
    if (!cache.owns(batch.position(row) - cache.lag)) return;
    char* entry = cache.entry(batch, batch.span(row), part, batch.position(row) - cache.lag);
    encode_entry(cache.format, x[row] + part * cache.width, cache.width, reinterpret_cast<float*>(scratch), entry);
  });
}

constexpr int PARTITION_KEYS = 128;
// Selected keys are scattered in memory, where the hardware prefetcher cannot predict them.
constexpr int KEYS_TO_PREFETCH = 24;

// Up to PANEL queries, packed as strips. In the product with the keys, the queries take the role of weights, one in
// each lane, and the keys take that of activations. So keys are read by pointer from wherever their pages are, and a
// softmax over them never has to cross lanes.
template <bool USE_BF16>
struct PackedQueries {
  using Dot = std::conditional_t<USE_BF16, Bf16Dot, FloatDot>;
  static constexpr Format OPERAND = USE_BF16 ? BFLOAT16 : FLOAT32;
  const Format key_format;
  const int64_t width;
  const int64_t lines;
  const int64_t strips;
  char* const packed;
  float* const staging;

  PackedQueries(int64_t count, const PagedCache& keys, Workspace& arena)
      : key_format(keys.format),
        width(keys.width),
        lines(width * bytes_of(OPERAND) / 4),
        strips(ceil_div(count, STRIP)),
        packed(arena.allocate<char>(strips * lines * LINE)),
        staging(arena.allocate<float>(TALL_ROWS * width)) {
    if (count % STRIP) __builtin_memset(packed + (strips - 1) * lines * LINE, 0, lines * LINE);
  }

  void set(int64_t index, const float* query, float scale) {
    char* row = reinterpret_cast<char*>(staging + width);
    char* word = packed + index / STRIP * lines * LINE + index % STRIP * 4;
    change_basis(key_format, query, width, scale, staging);
    for (int64_t i = 0, end = width; i < end; i += LANES) store_as(OPERAND, row, i, load(staging + i));
    for (int64_t line = 0, end = lines; line < end; ++line) store(word + line * LINE, load<int32_t>(row + 4 * line));
  }

  // Writes the dot product of every key with every query to `scores`, which is [key_count][PANEL].
  void score(const char* const* keys, int64_t key_count, float* scores) const {
    const char* rows[TALL_ROWS];
    const auto tile_at = [&](int64_t first, int64_t height) {
      for (int64_t j = first + KEYS_TO_PREFETCH; j < min(key_count, first + KEYS_TO_PREFETCH + height); ++j)
        prefetch(keys[j], entry_bytes(key_format, width));
      for (int64_t r = 0; r < height; ++r)
        rows[r] = entry_as<OPERAND>(key_format, keys[first + r], width, reinterpret_cast<char*>(staging + r * width));
      return Tile{rows, 4, packed, lines * LINE, lines, scores + first * PANEL, nullptr, 0};
    };
    int64_t done = 0;
    for (; strips == 1 && done + TALL_ROWS <= key_count; done += TALL_ROWS)
      multiply_tile<Dot, TALL_ROWS, 1>(tile_at(done, TALL_ROWS));
    for_each_tile(key_count - done, [&](int64_t first, int64_t height) {
      multiply_panel<Dot>(tile_at(done + first, height), height, strips);
    });
  }
};

// The pools of tokens that each row attends to, in position order. If `pools.data` is null, attention is dense.
struct Selection {
  RowsOf<int32_t> pools;
  int64_t pool_size;  // The tokens in a pool. It is a power of two, and no less than the number of DCP ranks.

  bool is_sparse(int64_t position) const { return pools.data && (position + 1) / pool_size > pools.width; }
};

struct AttentionArguments {
  Rows queries;
  PagedCache keys;
  PagedCache values;
  Selection selection;
  double scale;
  Batch batch;
  Rows out;

  int64_t position(int64_t row) const { return batch.position(row) - keys.lag; }

  // Returns how many of the keys that a row attends to are owned by this rank.
  int64_t key_count(int64_t row) const {
    const int64_t end = position(row) + 1;
    const int64_t size = selection.pool_size;
    return keys.num_owned_before(selection.is_sparse(end - 1) ? selection.pools.width * size + end % size : end);
  }

  // Returns the position of a sparse row's key. The selected pools' keys come first, and then the incomplete pool's.
  int64_t key_position(int64_t row, int64_t position, int64_t key) const {
    const int64_t size = selection.pool_size;
    const int64_t listed = keys.owned_index(key);
    const int64_t index = listed >> __builtin_ctzll(size);
    return (index < selection.pools.width ? selection.pools[row][index] : (position + 1) / size) * size +
           (listed & (size - 1));
  }

  // Returns the distance between heads in `out`. Under DCP, each head's output is followed by STRIP more values: its
  // maximum score, its sum of exponentials, and zeros.
  int64_t head_stride() const { return out.width / (queries.width / keys.width); }
};

// Queries that attend to the same keys: some query heads of one KV head, for consecutive rows of one span.
struct QueryGroup {
  int64_t first_row;
  int64_t rows;
  int64_t kv_head;
  int64_t first_head;
  int64_t heads;

  int64_t count() const { return rows * heads; }
  int64_t row(int64_t query) const { return first_row + query / heads; }
  int64_t head(int64_t query) const { return first_head + query % heads; }
};

// A softmax over some of the keys, not yet normalised. For each query it holds the maximum score, the sum of the
// scores' exponentials relative to that maximum, and the sum of the values weighted by those exponentials.
struct PartialSoftmax {
  float* max_score;
  float* sum_exp;
  float* values;
  int64_t queries;
  int64_t width;

  static int64_t floats(int64_t queries, int64_t width) { return 2 * PANEL + queries * width; }

  PartialSoftmax(float* memory, int64_t queries, int64_t width)
      : max_score(memory), sum_exp(memory + PANEL), values(memory + 2 * PANEL), queries(queries), width(width) {}

  void clear() const {
    __builtin_memset(max_score, 0, floats(queries, width) * 4);
    for (int i = 0; i < PANEL; ++i) max_score[i] = LOWEST_SCORE;
  }

  // Merges in another partial softmax's maxima and sums. Writes the factors by which this one's values and the other's
  // must be multiplied before they are added.
  void merge_statistics(const float* other_max, const float* other_sum, float* own_factor, float* other_factor) const {
    for (int64_t i = 0; i < queries; i += LANES) {
      const Floats new_max = max(load(max_score + i), load(other_max + i));
      store(own_factor + i, exp(load(max_score + i) - new_max));
      store(other_factor + i, exp(load(other_max + i) - new_max));
      store(sum_exp + i, fma(load(other_sum + i), load(other_factor + i), load(sum_exp + i) * load(own_factor + i)));
      store(max_score + i, new_max);
    }
  }

  static INLINE void merge_values(float* values, const float* other_values, int64_t width, float own_factor,
                                  float other_factor) {
    for (int64_t i = 0; i < width; i += LANES)
      store(values + i, fma(load(other_values + i), splat(other_factor), load(values + i) * own_factor));
  }

  void merge(const PartialSoftmax& partition) const {
    float own_factor[PANEL];
    float other_factor[PANEL];
    merge_statistics(partition.max_score, partition.sum_exp, own_factor, other_factor);
    for (int64_t q = 0; q < queries; ++q)
      merge_values(values + q * width, partition.values + q * width, width, own_factor[q], other_factor[q]);
  }

  // Normalises the values and writes them to the output. Under DCP it also writes the statistics for merge_stripes.
  void write(const QueryGroup& group, const AttentionArguments& args) const {
    for (int64_t q = 0, stride = args.head_stride(); q < queries; ++q) {
      float* to = args.out[group.row(q)] + group.head(q) * stride;
      const bool is_partial = stride > width;
      change_basis(args.values.format, values + q * width, width, is_partial && !sum_exp[q] ? 0 : 1.0f / sum_exp[q],
                   to);
      if (!is_partial) continue;
      __builtin_memset(to + width, 0, STRIP * 4);
      to[width] = max_score[q];
      to[width + 1] = sum_exp[q];
    }
  }

  // This is finite, so that merging a partition in which a query sees no key changes exactly nothing.
  static constexpr float LOWEST_SCORE = -1e30f;
};

// Computes attention over one partition of keys at a time, for one group of queries. With USE_BF16, two keys share each
// 4-byte word of the attention weights and of the values.
template <bool USE_BF16>
class PartitionAttention {
 public:
  PartitionAttention(const AttentionArguments& args, const QueryGroup& group, Workspace arena)
      : args_(args),
        group_(group),
        queries_(group.count(), args.keys, arena),
        weights_(arena.allocate<float>(PARTITION_KEYS * PANEL)),
        staged_(arena.allocate<char>(PANEL_STRIPS * PARTITION_KEYS * LINE)) {
    for (int64_t row = group.first_row; row < group.first_row + group.rows; ++row)
      prefetch(args.queries[row] + group.first_head * args.keys.width, 4 * group.heads * args.keys.width);
    for (int64_t q = 0; q < group.count(); ++q) {
      queries_.set(q, args.queries[group.row(q)] + group.head(q) * args.keys.width, args.scale);
      num_visible_[q] = int32_t(args.key_count(group.row(q)));
    }
  }

  void merge_into(const PartialSoftmax& softmax, int64_t partition) {
    const int64_t first = partition * PARTITION_KEYS;
    const int64_t count = min<int64_t>(PARTITION_KEYS, num_visible_[group_.count() - 1] - first);
    float max_score[PANEL];
    float sum_exp[PANEL];
    float own_factor[PANEL];
    float other_factor[PANEL];
    locate_entries(first, count);
    queries_.score(keys_, count, weights_);
    exponentiate(first, count, max_score, sum_exp);
    softmax.merge_statistics(max_score, sum_exp, own_factor, other_factor);
    const int64_t lines = ceil_div(count, KEYS_PER_WORD);
    for (int64_t column = 0; column < softmax.width; column += PANEL) {
      const int64_t width = min<int64_t>(PANEL, softmax.width - column);
      stage_values(count, column, width);
      for_each_tile(group_.count(), [&](int64_t first_query, int64_t height) {
        alignas(64) float results[TILE_ROWS][PANEL];
        const char* rows[TILE_ROWS];
        for (int64_t r = 0; r < height; ++r) rows[r] = reinterpret_cast<const char*>(weights_ + first_query + r);
        multiply_panel<typename PackedQueries<USE_BF16>::Dot>(
            {rows, PANEL * 4, staged_, STAGED_STRIP_BYTES, lines, results[0], nullptr, 0}, height, width / STRIP);
        for (int64_t r = 0, q = first_query; r < height; ++r, ++q)
          PartialSoftmax::merge_values(softmax.values + q * softmax.width + column, results[r], width, own_factor[q],
                                       other_factor[q]);
      });
    }
  }

 private:
  static constexpr int KEYS_PER_WORD = USE_BF16 ? 2 : 1;
  static constexpr int64_t STAGED_STRIP_BYTES = PARTITION_KEYS / KEYS_PER_WORD * LINE;

  // Looks up the addresses of the partition's keys and values through the block table.
  void locate_entries(int64_t first, int64_t count) {
    const AttentionArguments args = args_;
    const Span& span = args.batch.span(group_.first_row);
    const int64_t position = args.position(group_.first_row);
    const bool sparse = args.selection.is_sparse(position);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t at =
          sparse ? args.key_position(group_.first_row, position, first + j) : args.keys.owned_index(first + j);
      keys_[j] = args.keys.entry(args.batch, span, group_.kv_head, at);
      values_[j] = args.values.entry(args.batch, span, group_.kv_head, at);
      if (j < KEYS_TO_PREFETCH) prefetch(keys_[j], entry_bytes(args.keys.format, args.keys.width));
      if (values_[j] != keys_[j]) __builtin_prefetch(values_[j], 0, 2);
    }
  }

  // Turns scores into attention weights in place, as [keys / KEYS_PER_WORD][PANEL] words. Masked keys get weight zero.
  void exponentiate(int64_t first, int64_t count, float* max_scores, float* sums_exp) {
    float* const weights = weights_;
    for (int64_t i = 0; i < queries_.strips * STRIP; i += LANES) {
      const Ints num_visible = load<Ints>(num_visible_ + i) - int32_t(first);
      const auto score = [&](int64_t j) {
        return num_visible > int32_t(j) ? load(weights + j * PANEL + i) : splat(-INF);
      };
      Floats max_score = splat(PartialSoftmax::LOWEST_SCORE);
      Floats sum_exp{};
      for (int64_t j = 0; j < count; ++j) max_score = max(score(j), max_score);
      for (int64_t j = 0; j < count; j += KEYS_PER_WORD) {
        const Floats weight = exp(score(j) - max_score);
        if constexpr (USE_BF16) {
          const Words low = round_bf16(weight);
          const Words high = round_bf16(exp(score(j + 1) - max_score));
          sum_exp += Floats(low) + Floats(high);
          store(weights + j / 2 * PANEL + i, low >> 16 | high);
        } else {
          sum_exp += weight;
          store(weights + j * PANEL + i, weight);
        }
      }
      store(max_scores + i, max_score);
      store(sums_exp + i, sum_exp);
    }
  }

  // Copies `width` columns of the partition's values into strips, so that they can be multiplied like weights.
  void stage_values(int64_t count, int64_t column, int64_t width) {
    char* const staged = staged_;
    with_format(args_.values.format, [&, entry_width = args_.values.width](auto format) {
      for (int64_t j = 0; j < count; j += KEYS_PER_WORD) {
        // If the number of keys is odd, the last is paired with itself, and the second copy has weight zero.
        const CacheEntry<format> value(values_[j], entry_width);
        const CacheEntry<format> partner(values_[min(j + 1, count - 1)], entry_width);
        char* line = staged + j / KEYS_PER_WORD * LINE;
        for (uint64_t i = 0; i < uint64_t(width); i += LANES) {
          char* to = line + i / STRIP * STAGED_STRIP_BYTES + i % STRIP * 4;
          if constexpr (USE_BF16) store(to, value.halves(column + i) | partner.halves(column + i) << 16);
          else store(to, value[column + i]);
        }
      }
    });
  }

  const AttentionArguments& args_;
  const QueryGroup group_;
  PackedQueries<USE_BF16> queries_;
  float* const weights_;
  char* const staged_;
  int32_t num_visible_[PANEL] = {};  // How many keys each query sees. The group's last query sees the most.
  const char* keys_[PARTITION_KEYS];
  const char* values_[PARTITION_KEYS];
};

void attend_partitions(const AttentionArguments& args, const QueryGroup& group, int64_t first, int64_t end,
                       const PartialSoftmax& softmax, Workspace arena) {
  const auto run = [&](auto&& attention) {
    for (int64_t partition = first; partition < end; ++partition) attention.merge_into(softmax, partition);
  };
  softmax.clear();
  if (BF16_DOT && args.keys.format != FLOAT32 && args.values.format != FLOAT32)
    run(PartitionAttention<BF16_DOT>(args, group, arena));
  else run(PartitionAttention<false>(args, group, arena));
}

void attention(ThreadPool& thread_pool, AttentionArguments args, Workspace workspace) {
  const Batch& batch = args.batch;
  const int64_t width = args.values.width;
  const int64_t heads_per_kv_head = args.queries.width / args.keys.width / args.keys.parts;
  const int64_t heads =
      min<int64_t>(heads_per_kv_head, batch.rows * args.keys.parts * STRIP < thread_pool.threads ? STRIP : PANEL);
  const int64_t head_groups = ceil_div(heads_per_kv_head, heads);

  // Group each sequence's consecutive query rows into runs, so that a run's queries (at most PANEL) read each key once.
  // A row with sparse attention selects its own keys, so it is a run by itself.
  int32_t* starts = workspace.allocate<int32_t>(batch.rows + 1);
  int64_t runs = 0;
  int64_t longest_run = 0;
  int64_t max_keys = 0;
  for (int64_t row = 0; row < batch.rows; ++row) {
    const int64_t position = args.position(row);
    if (row == batch.span(row).first_row || args.selection.is_sparse(position) ||
        row - starts[runs - 1] == PANEL / heads)
      starts[runs++] = int32_t(row);
    longest_run = max(longest_run, row + 1 - starts[runs - 1]);
    max_keys = max(max_keys, args.key_count(row));
  }
  starts[runs] = int32_t(batch.rows);

  const int64_t groups = args.keys.parts * head_groups * runs;
  const auto group_at = [&](int64_t index) {
    const int64_t run = index % runs;
    const int64_t first_head = index / runs % head_groups * heads;
    const int64_t kv_head = index / runs / head_groups;
    return QueryGroup{starts[run], starts[run + 1] - starts[run], kv_head, kv_head * heads_per_kv_head + first_head,
                      min(heads, heads_per_kv_head - first_head)};
  };
  const auto partitions_of = [&](const QueryGroup& group) {
    return ceil_div(args.key_count(group.first_row + group.rows - 1), PARTITION_KEYS);
  };

  const int64_t partitions = ceil_div(max_keys, PARTITION_KEYS);
  const int64_t floats = PartialSoftmax::floats(longest_run * heads, width);
  // With enough groups to occupy the threads, or no room for partial results, each task attends over all its keys.
  if (groups >= tasks_wanted(thread_pool) || partitions <= 1 || groups * partitions * floats * 4 > workspace.bytes) {
    run_tasks(thread_pool, groups, [&](int64_t index, char* scratch) {
      Workspace arena = thread_scratch(scratch);
      const QueryGroup group = group_at(index);
      const PartialSoftmax softmax(arena.allocate<float>(floats), group.count(), width);
      attend_partitions(args, group, 0, partitions_of(group), softmax, arena);
      softmax.write(group, args);
    });
    return;
  }

  // Otherwise each partition is a task, and the partial results are merged in order afterwards.
  float* partials = workspace.allocate<float>(groups * partitions * floats);
  run_tasks(thread_pool, groups * partitions, [&](int64_t task, char* scratch) {
    const QueryGroup group = group_at(task / partitions);
    const int64_t partition = task % partitions;
    // Under DCP this rank may own no key of a row. The first partition then still runs, to clear the result.
    if (partition == 0 || partition < partitions_of(group))
      attend_partitions(args, group, partition, min(partition + 1, partitions_of(group)),
                        {partials + task * floats, group.count(), width}, thread_scratch(scratch));
  });
  for_each(thread_pool, groups, partitions * floats, [&](int64_t index, char*) {
    const QueryGroup group = group_at(index);
    const PartialSoftmax softmax(partials + index * partitions * floats, group.count(), width);
    for (int64_t partition = 1; partition < partitions_of(group); ++partition)
      softmax.merge({softmax.max_score + partition * floats, group.count(), width});
    softmax.write(group, args);
  });
}
