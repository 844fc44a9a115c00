// Sampling a token from a row of logits, and computing log-probabilities.

// How to sample one token. This mirrors SAMPLING_RECORD in ops/sampling_tables.py.
struct SamplingRecord {
  uint64_t key;  // A hash of the seed and the position, which determines the noise.
  int32_t row;
  int32_t top_k;
  int32_t first_edit;
  int32_t edits;
  int32_t mask;  // The word of `masks` at which its bitmask of allowed tokens starts, or -1 if all are allowed.
  float temperature;
  float top_p;
  float min_p;
};

// A change to one token's logit. A positive logit is divided by `penalty` and any other is multiplied by it, and then
// `offset` is added. This mirrors LOGIT_EDIT in ops/sampling_tables.py.
struct LogitEdit {
  int32_t token;
  float penalty;
  float offset;
};

// Copies a row and pads it to whole vectors with -INF. Returns the padded width.
INLINE int64_t copy_padded(const float* row, int64_t width, float* to) {
  const int64_t padded = round_up(width, LANES);
  __builtin_memcpy(to, row, width * 4);
  for (int64_t i = width; i < padded; ++i) to[i] = -INF;
  return padded;
}

// The largest value in a row, and the first index that holds it. The index is -1 if the row has a NaN or its largest
// value is infinite.
struct ArgMax {
  float value;
  int32_t index;

  ArgMax(const float* x, int64_t padded) : index(-1) {
    Floats maxima = splat(-INF);
    Ints indices{};
    Ints is_nan{};
    for (int64_t i = 0; i < padded; i += LANES) {
      const Floats v = load(x + i);
      indices = v > maxima ? lane_numbers() + int32_t(i) : indices;
      maxima = max(v, maxima);
      is_nan |= v != v;
    }
    value = lane_max(maxima);
    if (!__builtin_isfinite(value) || lane_sum(to_floats(is_nan)) != 0) return;
    for (int lane = 0; lane < LANES; ++lane)
      if (maxima[lane] == value && (index < 0 || indices[lane] < index)) index = indices[lane];
  }
};

// Sets the weights below `threshold` to zero, and returns the sum of the rest.
INLINE float zero_below(float* weights, int64_t padded, float threshold) {
  Floats total{};
  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats kept = load(weights + i) >= threshold ? load(weights + i) : Floats{};
    store(weights + i, kept);
    total += kept;
  }
  return lane_sum(total);
}

// Returns the sum of the weights that are larger than `bound`.
INLINE float weight_above(const float* weights, int64_t padded, float bound) {
  Floats total{};
  for (int64_t i = 0; i < padded; i += LANES) total += load(weights + i) > bound ? load(weights + i) : Floats{};
  return lane_sum(total);
}

// Returns 32 random bits for each of these tokens. `uniform_noise` in ops/sampling_tables.py computes the same hash.
INLINE Words noise(uint64_t key, Words tokens) {
  Words z = tokens + uint32_t(key);
  z = (z ^ z >> 17) * 0xed5ad4bb + uint32_t(key >> 32);
  z = (z ^ z >> 11) * 0xac4c1b51;
  z = (z ^ z >> 15) * 0x31848bab;
  return z ^ z >> 14;
}

// Samples one of the tokens whose weight is above `bound`, in proportion to its weight. This is the exponential form of
// the Gumbel-max trick: with u uniform, the largest weight / -log(1 - u) wins. Each token has its own noise, so the
// winner does not depend on the order of the tokens, and a small change of the weights rarely changes it.
INLINE int32_t exponential_race(const float* weights, int64_t padded, float bound, uint64_t key) {
  int32_t winner = -1;
  double best = 0;
  // A token can win only if its weight exceeds this times the top 24 bits of its noise. It is slightly too low, so that
  // rounding cannot hide a winner.
  Floats score_to_beat{};
  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats w = load(weights + i);
    const Words bits = noise(key, Words(lane_numbers() + int32_t(i)));
    // Since -log(1 - u) is at least u, most tokens are ruled out without a logarithm.
    uint64_t candidates = mask_of_lanes_above(w, max(to_floats(Ints(bits >> 8)) * score_to_beat, splat(bound)));
    for (; candidates; candidates &= candidates - 1) {
      const int lane = __builtin_ctzll(candidates);
      const double score = weights[i + lane] / -__builtin_log1p(-(bits[lane] + 0.5) * 0x1p-32);
      if (score > best) {
        best = score;
        winner = int32_t(i + lane);
        score_to_beat = splat(float(best * 0x1.fffp-25));
      }
    }
  }
  return winner;
}

// Samples a token for each record. It applies penalties and logit bias, the grammar's bitmask, the temperature, min-p,
// top-k and top-p, in that order. A row whose logits are not finite gets the token -1.
void sample(ThreadPool& thread_pool, Rows logits, const SamplingRecord* records, int64_t count, const LogitEdit* edits,
            const uint32_t* masks, int32_t* tokens) {
  run_tasks(thread_pool, count, [&](int64_t index, char* scratch) {
    const SamplingRecord record = records[index];
    float* x = thread_scratch(scratch).allocate<float>(logits.width);
    const int64_t padded = copy_padded(logits[record.row], logits.width, x);
    for (int64_t e = record.first_edit; e < record.first_edit + record.edits; ++e) {
      float& logit = x[edits[e].token];
      logit = (logit > 0 ? logit / edits[e].penalty : logit * edits[e].penalty) + edits[e].offset;
    }
    for (int64_t i = 0; i < padded && record.mask >= 0; i += LANES) {
      const Words bits = (Words{} + (masks[record.mask + i / 32] >> i % 32)) >> Words(lane_numbers());
      store(x + i, (bits & 1) != 0 ? load(x + i) : splat(-INF));
    }
    const ArgMax largest(x, padded);
    tokens[index] = largest.index;
    if (record.temperature == 0 || largest.index < 0) return;
    for (int64_t i = 0; i < padded; i += LANES) store(x + i, exp((load(x + i) - largest.value) / record.temperature));
    const bool top_k = record.top_k > 0 && record.top_k < logits.width;
    const float total = zero_below(x, padded, max(record.min_p, top_k ? kth_largest(x, padded, record.top_k) : 0.0f));
    // Top-p is done by rejection, without sorting. The winner among all tokens also wins in any subset that includes
    // it, so a winner inside the nucleus is the answer. A winner outside it rules out every token that weighs no more,
    // and the race is run again.
    float weight = 0;
    do {
      weight = x[tokens[index] = exponential_race(x, padded, weight, record.key)];
    } while (record.top_p < 1 && weight < 1 && weight_above(x, padded, weight) >= record.top_p * total);
  });
}

// Computes log-probabilities for each of `rows`. Column 0 of `tokens` names a token, and the other columns receive the
// likeliest tokens, with the lowest id first on a tie. `out` receives the log-probability of each entry of `tokens`.
void log_probabilities(ThreadPool& thread_pool, Rows logits, const int32_t* rows, RowsOf<int32_t> tokens, Rows out) {
  run_tasks(thread_pool, tokens.count, [&](int64_t index, char* scratch) {
    const float* row = logits[rows[index]];
    float* x = thread_scratch(scratch).allocate<float>(logits.width);
    const int64_t padded = copy_padded(row, logits.width, x);
    const float largest = ArgMax(x, padded).value;
    Floats total{};
    for (int64_t i = 0; i < padded; i += LANES) total += exp(load(x + i) - largest);
    const float log_total = __builtin_logf(lane_sum(total));
    for (int64_t k = 0; k < tokens.width; ++k) {
      int32_t& token = tokens[index][k];
      if (k > 0) {
        token = max(ArgMax(x, padded).index, 0);
        x[token] = -INF;
      }
      out[index][k] = (row[token] - largest) - log_total;
    }
  });
}
