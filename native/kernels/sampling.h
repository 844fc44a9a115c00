// Choosing a token from a row of logits, and its log-probability.

// One row of ops/sampling.py's DRAW.
struct Draw {
  uint64_t key;  // of the seed and the position
  int32_t row, top_k, first_edit, edits;
  float temperature, top_p, min_p, padding;
};

// One row of its EDIT: the logit is divided by `penalty` if positive and multiplied otherwise, then moved.
struct Edit {
  int32_t token;
  float penalty, offset;
};

// Copies a row and pads it to whole vectors with -INF. Returns the padded width.
INLINE int64_t copy_padded(const float* row, int64_t width, float* to) {
  const int64_t padded = round_up(width, LANES);
  __builtin_memcpy(to, row, width * 4);
  for (int64_t i = width; i < padded; ++i) to[i] = -INF;
  return padded;
}

// The largest value and the first place that holds it; the place is -1 if a NaN or an infinite peak spoils the row.
struct Peak {
  float value;
  int32_t index;

  Peak(const float* x, int64_t padded) : index(-1) {
    Floats peaks = splat(-INF);
    Ints places{}, spoilt{};
    for (int64_t i = 0; i < padded; i += LANES) {
      const Floats v = load(x + i);
      places = v > peaks ? lane_numbers() + int32_t(i) : places;
      peaks = max(v, peaks);
      spoilt |= v != v;
    }
    value = lane_max(peaks);
    if (!__builtin_isfinite(value) || lane_sum(to_floats(spoilt)) != 0) return;
    for (int lane = 0; lane < LANES; ++lane)
      if (peaks[lane] == value && (index < 0 || places[lane] < index)) index = places[lane];
  }
};

// Zeroes the weights below `cut`, and returns the sum of the rest.
INLINE float keep_from(float* weights, int64_t padded, float cut) {
  Floats total{};
  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats kept = load(weights + i) >= cut ? load(weights + i) : Floats{};
    store(weights + i, kept);
    total += kept;
  }
  return lane_sum(total);
}

// SplitMix64's output for this token, as a number strictly between 0 and 1.
INLINE double uniform(uint64_t key, int64_t token) {
  uint64_t z = key + uint64_t(token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (double(int64_t((z ^ z >> 31) >> 12)) + 0.5) * 0x1p-52;
}

// An exponential race: the token with the largest weight / -log(1 - u) wins. Each token's noise is its own, so
// the winner does not depend on the order of the tokens, and a small change of the weights rarely changes it.
INLINE int32_t race(const float* weights, int64_t width, uint64_t key) {
  int32_t winner = -1;
  double best = 0;
  for (int64_t token = 0; token < width; ++token) {
    if (weights[token] == 0) continue;
    const double u = uniform(key, token);
    if (weights[token] <= best * u) continue;  // -log(1 - u) is at least u, so most tokens need no logarithm
    const double pace = weights[token] / -__builtin_log1p(-u);
    if (pace > best) best = pace, winner = int32_t(token);
  }
  return winner;
}

void sample(Pool& pool, Rows logits, const Draw* draws, int64_t count, const Edit* edits, int32_t* tokens) {
  run_tasks(pool, count, [&](int64_t index, char* scratch) {
    const Draw draw = draws[index];
    float* x = thread_scratch(scratch).take<float>(logits.width);
    const int64_t padded = copy_padded(logits[draw.row], logits.width, x);
    for (int64_t e = draw.first_edit; e < draw.first_edit + draw.edits; ++e) {
      float& logit = x[edits[e].token];
      logit = (logit > 0 ? logit / edits[e].penalty : logit * edits[e].penalty) + edits[e].offset;
    }
    const Peak peak(x, padded);
    tokens[index] = peak.index;
    if (draw.temperature == 0 || peak.index < 0) return;
    for (int64_t i = 0; i < padded; i += LANES) store(x + i, exp((load(x + i) - peak.value) / draw.temperature));
    const bool top_k = draw.top_k > 0 && draw.top_k < logits.width;
    const float total = keep_from(x, padded, max(draw.min_p, top_k ? kth_largest(x, padded, draw.top_k) : 0.0f));
    if (draw.top_p < 1)
      keep_from(x, padded, min(threshold(x, padded, draw.top_p * total, [](Floats w) { return w; }), 1.0f));
    tokens[index] = race(x, logits.width, draw.key);
  });
}

// For each of `rows`: column 0 of `tokens` names a token, and the other columns receive the likeliest ones, the
// earliest first on a tie. `out` receives the log-probability of each.
void log_probabilities(Pool& pool, Rows logits, const int32_t* rows, RowsOf<int32_t> tokens, Rows out) {
  run_tasks(pool, tokens.count, [&](int64_t index, char* scratch) {
    const float* row = logits[rows[index]];
    float* x = thread_scratch(scratch).take<float>(logits.width);
    const int64_t padded = copy_padded(row, logits.width, x);
    const float peak = Peak(x, padded).value;
    Floats total{};
    for (int64_t i = 0; i < padded; i += LANES) total += exp(load(x + i) - peak);
    const float log_total = __builtin_logf(lane_sum(total));
    for (int64_t k = 0; k < tokens.width; ++k) {
      int32_t& token = tokens[index][k];
      if (k > 0) token = max(Peak(x, padded).index, 0), x[token] = -INF;
      out[index][k] = (row[token] - peak) - log_total;
    }
  });
}
