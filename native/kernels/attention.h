// Paged attention: grouped-query or latent, over all earlier tokens or over selected pools of them.
//
// A query's keys are cut into blocks of KEY_BLOCK, counted from its first key. Each block gives a softmax of its
// own, and these are folded together in order. Whether one task does all of that for many queries (prefill), or
// the blocks are spread over threads (decode), the arithmetic is the same.

void store_entries(Pool& pool, Rows x, Paged cache, Batch batch) {
  for_each(pool, x.count * cache.parts, cache.width, [&](int64_t index, char* scratch) {
    const int64_t row = index / cache.parts, part = index % cache.parts;
    if (!cache.keeps(batch.position(row) - cache.lag)) return;
    char* entry = cache.entry(batch, batch.span(row), part, batch.position(row) - cache.lag);
    encode_entry(cache.format, x[row] + part * cache.width, cache.width, reinterpret_cast<float*>(scratch), entry);
  });
}

constexpr int KEY_BLOCK = 128;
constexpr int KEYS_AHEAD = 24;  // selected keys lie scattered, where the hardware cannot guess them

// Up to PANEL queries as strips. They play the part of weights, one to a lane, and the keys that of activations.
// So keys are read by pointer from wherever their pages are, and a softmax over them never has to cross lanes.
// PAIRS multiplies in BF16.
template <bool PAIRS>
struct Queries {
  using Dot = std::conditional_t<PAIRS, Bf16Dot, FloatDot>;
  static constexpr Format OPERAND = PAIRS ? BFLOAT16 : FLOAT32;
  const Format key_format;
  const int64_t width, lines, strips;
  char* const packed;
  float* const staging;

  Queries(int64_t count, const Paged& keys, Workspace& space)
      : key_format(keys.format),
        width(keys.width),
        lines(width * bytes_of(OPERAND) / 4),
        strips(ceil_div(count, STRIP)),
        packed(space.take<char>(strips * lines * LINE)),
        staging(space.take<float>(TALL_ROWS * width)) {
    if (count % STRIP) __builtin_memset(packed + (strips - 1) * lines * LINE, 0, lines * LINE);
  }

  void set(int64_t index, const float* query, float scale) {
    char *row = reinterpret_cast<char*>(staging + width),
         *word = packed + index / STRIP * lines * LINE + index % STRIP * 4;
    change_basis(key_format, query, width, scale, staging);
    for (int64_t i = 0, end = width; i < end; i += LANES) store_as(OPERAND, row, i, load(staging + i));
    for (int64_t line = 0, end = lines; line < end; ++line) store(word + line * LINE, load<int32_t>(row + 4 * line));
  }

  // scores is [key_count][PANEL].
  void score(const char* const* keys, int64_t key_count, float* scores) const {
    const char* rows[TALL_ROWS];
    const auto tile_at = [&](int64_t first, int64_t height) {
      for (int64_t j = first + KEYS_AHEAD; j < min(key_count, first + KEYS_AHEAD + height); ++j)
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

// The pools that each row attends to, in position order. Without data, every row attends to all its past.
struct Selection {
  RowsOf<int32_t> pools;
  int64_t pool_size;  // a power of two, and no less than a cache's stripes

  bool is_sparse(int64_t position) const { return pools.data && (position + 1) / pool_size > pools.width; }
};

struct Attention {
  Rows queries;
  Paged keys, values;
  Selection selection;
  double scale;
  Batch batch;
  Rows out;

  int64_t position(int64_t row) const { return batch.position(row) - keys.lag; }

  // Of the keys that a row attends to, those that this rank keeps.
  int64_t key_count(int64_t row) const {
    const int64_t end = position(row) + 1, size = selection.pool_size;
    return keys.kept_before(selection.is_sparse(end - 1) ? selection.pools.width * size + end % size : end);
  }

  // The position of a sparse row's key: the chosen pools come first, then the unfinished one.
  int64_t key_position(int64_t row, int64_t position, int64_t key) const {
    const int64_t size = selection.pool_size, listed = keys.kept(key), index = listed >> __builtin_ctzll(size);
    return (index < selection.pools.width ? selection.pools[row][index] : (position + 1) / size) * size +
           (listed & (size - 1));
  }

  // For a stripe, each head's output is followed by its softmax's peak and total, and padding.
  int64_t head_stride() const { return out.width / (queries.width / keys.width); }
};

// Queries that share their keys: some heads of one key head, for consecutive rows of one span.
struct QueryGroup {
  int64_t first_row, rows, key_head, first_head, heads;

  int64_t count() const { return rows * heads; }
  int64_t row(int64_t query) const { return first_row + query / heads; }
  int64_t head(int64_t query) const { return first_head + query % heads; }
};

// A softmax over some keys, not yet normalised: each query's peak score, sum of weights and weighted values.
struct Softmax {
  float *peak, *total, *values;
  int64_t queries, width;

  static int64_t floats(int64_t queries, int64_t width) { return 2 * PANEL + queries * width; }

  Softmax(float* memory, int64_t queries, int64_t width)
      : peak(memory), total(memory + PANEL), values(memory + 2 * PANEL), queries(queries), width(width) {}

  void clear() const {
    __builtin_memset(peak, 0, floats(queries, width) * 4);
    for (int i = 0; i < PANEL; ++i) peak[i] = LOWEST;
  }

  // Takes in a block's peaks and totals, and gives the factors for the old values and for the block's.
  void fold_totals(const float* block_peak, const float* block_total, float* keep, float* add) const {
    for (int64_t i = 0; i < queries; i += LANES) {
      const Floats highest = max(load(peak + i), load(block_peak + i));
      store(keep + i, exp(load(peak + i) - highest));
      store(add + i, exp(load(block_peak + i) - highest));
      store(total + i, fma(load(block_total + i), load(add + i), load(total + i) * load(keep + i)));
      store(peak + i, highest);
    }
  }

  static INLINE void fold_values(float* values, const float* block_values, int64_t width, float keep, float add) {
    for (int64_t i = 0; i < width; i += LANES)
      store(values + i, fma(load(block_values + i), splat(add), load(values + i) * keep));
  }

  void fold(const Softmax& block) const {
    float keep[PANEL], add[PANEL];
    fold_totals(block.peak, block.total, keep, add);
    for (int64_t q = 0; q < queries; ++q)
      fold_values(values + q * width, block.values + q * width, width, keep[q], add[q]);
  }

  void write(const QueryGroup& group, const Attention& call) const {
    for (int64_t q = 0, stride = call.head_stride(); q < queries; ++q) {
      float* to = call.out[group.row(q)] + group.head(q) * stride;
      const bool is_stripe = stride > width;
      change_basis(call.values.format, values + q * width, width, is_stripe && !total[q] ? 0 : 1.0f / total[q], to);
      if (!is_stripe) continue;
      __builtin_memset(to + width, 0, STRIP * 4);
      to[width] = peak[q], to[width + 1] = total[q];
    }
  }

  // Finite, so that a block in which a query sees no key folds in as exactly nothing.
  static constexpr float LOWEST = -1e30f;
};

// Folds blocks of keys into a group's softmax. With PAIRS, two keys share each word of weights and of values.
template <bool PAIRS>
class BlockAttention {
 public:
  BlockAttention(const Attention& call, const QueryGroup& group, Workspace space)
      : call_(call),
        group_(group),
        queries_(group.count(), call.keys, space),
        weights_(space.take<float>(KEY_BLOCK * PANEL)),
        staged_(space.take<char>(PANEL_STRIPS * KEY_BLOCK * LINE)) {
    for (int64_t row = group.first_row; row < group.first_row + group.rows; ++row)
      prefetch(call.queries[row] + group.first_head * call.keys.width, 4 * group.heads * call.keys.width);
    for (int64_t q = 0; q < group.count(); ++q) {
      queries_.set(q, call.queries[group.row(q)] + group.head(q) * call.keys.width, call.scale);
      visible_[q] = int32_t(call.key_count(group.row(q)));
    }
  }

  void fold_into(const Softmax& softmax, int64_t block) {
    const int64_t first = block * KEY_BLOCK, count = min<int64_t>(KEY_BLOCK, visible_[group_.count() - 1] - first);
    float peak[PANEL], total[PANEL], keep[PANEL], add[PANEL];
    locate(first, count);
    queries_.score(keys_, count, weights_);
    exponentiate(first, count, peak, total);
    softmax.fold_totals(peak, total, keep, add);
    const int64_t lines = ceil_div(count, KEYS_PER_WORD);
    for (int64_t column = 0; column < softmax.width; column += PANEL) {
      const int64_t width = min<int64_t>(PANEL, softmax.width - column);
      stage_values(count, column, width);
      for_each_tile(group_.count(), [&](int64_t first_query, int64_t height) {
        alignas(64) float results[TILE_ROWS][PANEL];
        const char* rows[TILE_ROWS];
        for (int64_t r = 0; r < height; ++r) rows[r] = reinterpret_cast<const char*>(weights_ + first_query + r);
        multiply_panel<typename Queries<PAIRS>::Dot>(
            {rows, PANEL * 4, staged_, STAGED_STRIP_BYTES, lines, results[0], nullptr, 0}, height, width / STRIP);
        for (int64_t r = 0, q = first_query; r < height; ++r, ++q)
          Softmax::fold_values(softmax.values + q * softmax.width + column, results[r], width, keep[q], add[q]);
      });
    }
  }

 private:
  static constexpr int KEYS_PER_WORD = PAIRS ? 2 : 1;
  static constexpr int64_t STAGED_STRIP_BYTES = KEY_BLOCK / KEYS_PER_WORD * LINE;

  void locate(int64_t first, int64_t count) {
    const Attention call = call_;
    const Span& span = call.batch.span(group_.first_row);
    const int64_t position = call.position(group_.first_row);
    const bool sparse = call.selection.is_sparse(position);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t at = sparse ? call.key_position(group_.first_row, position, first + j) : call.keys.kept(first + j);
      keys_[j] = call.keys.entry(call.batch, span, group_.key_head, at);
      values_[j] = call.values.entry(call.batch, span, group_.key_head, at);
      if (j < KEYS_AHEAD) prefetch(keys_[j], entry_bytes(call.keys.format, call.keys.width));
      if (values_[j] != keys_[j]) __builtin_prefetch(values_[j], 0, 2);
    }
  }

  // Turns scores into weights, in place: [keys / KEYS_PER_WORD][PANEL] words.
  void exponentiate(int64_t first, int64_t count, float* peaks, float* totals) {
    float* const weights = weights_;
    for (int64_t i = 0; i < queries_.strips * STRIP; i += LANES) {
      const Ints seen = load<Ints>(visible_ + i) - int32_t(first);
      const auto score = [&](int64_t j) { return seen > int32_t(j) ? load(weights + j * PANEL + i) : splat(-INF); };
      Floats peak = splat(Softmax::LOWEST), total{};
      for (int64_t j = 0; j < count; ++j) peak = max(score(j), peak);
      for (int64_t j = 0; j < count; j += KEYS_PER_WORD) {
        const Floats weight = exp(score(j) - peak);
        if constexpr (PAIRS) {
          const Words low = round_bf16(weight), high = round_bf16(exp(score(j + 1) - peak));
          total += Floats(low) + Floats(high);
          store(weights + j / 2 * PANEL + i, low >> 16 | high);
        } else {
          total += weight;
          store(weights + j * PANEL + i, weight);
        }
      }
      store(peaks + i, peak);
      store(totals + i, total);
    }
  }

  // Copies some columns of the block's values into strips.
  void stage_values(int64_t count, int64_t column, int64_t width) {
    char* const staged = staged_;
    with_format(call_.values.format, [&, whole = call_.values.width](auto format) {
      for (int64_t j = 0; j < count; j += KEYS_PER_WORD) {
        // An odd last key is paired with itself, at weight zero.
        const Entry<format> value(values_[j], whole), partner(values_[min(j + 1, count - 1)], whole);
        char* line = staged + j / KEYS_PER_WORD * LINE;
        for (uint64_t i = 0; i < uint64_t(width); i += LANES) {
          char* to = line + i / STRIP * STAGED_STRIP_BYTES + i % STRIP * 4;
          if constexpr (PAIRS) store(to, value.halves(column + i) | partner.halves(column + i) << 16);
          else store(to, value[column + i]);
        }
      }
    });
  }

  const Attention& call_;
  const QueryGroup group_;
  Queries<PAIRS> queries_;
  float* const weights_;
  char* const staged_;
  int32_t visible_[PANEL] = {};  // how many keys each query sees; the group's last sees the most
  const char *keys_[KEY_BLOCK], *values_[KEY_BLOCK];
};

void attend_blocks(const Attention& call, const QueryGroup& group, int64_t first, int64_t end, const Softmax& softmax,
                   Workspace space) {
  const auto run = [&](auto&& attention) {
    for (int64_t block = first; block < end; ++block) attention.fold_into(softmax, block);
  };
  softmax.clear();
  if (BF16_DOT && call.keys.format != FLOAT32 && call.values.format != FLOAT32)
    run(BlockAttention<BF16_DOT>(call, group, space));
  else run(BlockAttention<false>(call, group, space));
}

void attention(Pool& pool, Attention call, Workspace workspace) {
  const Batch& batch = call.batch;
  const int64_t width = call.values.width, sharing = call.queries.width / call.keys.width / call.keys.parts;
  const int64_t heads = min<int64_t>(sharing, batch.rows * call.keys.parts * STRIP < pool.threads ? STRIP : PANEL);
  const int64_t head_groups = ceil_div(sharing, heads);

  // Runs of rows that fill a panel of queries. A sparse row has keys of its own, so it stands alone.
  int32_t* starts = workspace.take<int32_t>(batch.rows + 1);
  int64_t runs = 0, longest_run = 0, most_keys = 0;
  for (int64_t row = 0; row < batch.rows; ++row) {
    const int64_t position = call.position(row);
    if (row == batch.span(row).first_row || call.selection.is_sparse(position) ||
        row - starts[runs - 1] == PANEL / heads)
      starts[runs++] = int32_t(row);
    longest_run = max(longest_run, row + 1 - starts[runs - 1]);
    most_keys = max(most_keys, call.key_count(row));
  }
  starts[runs] = int32_t(batch.rows);

  const int64_t groups = call.keys.parts * head_groups * runs;
  const auto group_at = [&](int64_t index) {
    const int64_t run = index % runs, first_head = index / runs % head_groups * heads,
                  key_head = index / runs / head_groups;
    return QueryGroup{starts[run], starts[run + 1] - starts[run], key_head, key_head * sharing + first_head,
                      min(heads, sharing - first_head)};
  };
  const auto blocks_of = [&](const QueryGroup& group) {
    return ceil_div(call.key_count(group.first_row + group.rows - 1), KEY_BLOCK);
  };

  const int64_t blocks = ceil_div(most_keys, KEY_BLOCK), floats = Softmax::floats(longest_run * heads, width);
  if (groups >= tasks_wanted(pool) || blocks <= 1 || groups * blocks * floats * 4 > workspace.bytes) {
    run_tasks(pool, groups, [&](int64_t index, char* scratch) {
      Workspace space = thread_scratch(scratch);
      const QueryGroup group = group_at(index);
      const Softmax softmax(space.take<float>(floats), group.count(), width);
      attend_blocks(call, group, 0, blocks_of(group), softmax, space);
      softmax.write(group, call);
    });
    return;
  }

  float* partials = workspace.take<float>(groups * blocks * floats);
  run_tasks(pool, groups * blocks, [&](int64_t task, char* scratch) {
    const QueryGroup group = group_at(task / blocks);
    const int64_t block = task % blocks;
    if (block == 0 || block < blocks_of(group))  // a stripe may have no key for a row
      attend_blocks(call, group, block, min(block + 1, blocks_of(group)),
                    {partials + task * floats, group.count(), width}, thread_scratch(scratch));
  });
  for_each(pool, groups, blocks * floats, [&](int64_t index, char*) {
    const QueryGroup group = group_at(index);
    const Softmax softmax(partials + index * blocks * floats, group.count(), width);
    for (int64_t block = 1; block < blocks_of(group); ++block)
      softmax.fold({softmax.peak + block * floats, group.count(), width});
    softmax.write(group, call);
  });
}
