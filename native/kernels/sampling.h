// Choosing a token from a row of logits, and its log-probability.

// One row of ops/draws.py's DRAW.
struct Draw {
  uint64_t key;  // of the seed and the position
  int32_t row, top_k, first_edit, edits;
  int32_t mask;  // where its bits start among the masks, one for each token that it may take; -1 if it may take any
  float temperature, top_p, min_p;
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

// The sum of the weights that are larger than `bound`.
INLINE float weight_above(const float* weights, int64_t padded, float bound) {
  Floats total{};
  for (int64_t i = 0; i < padded; i += LANES) total += load(weights + i) > bound ? load(weights + i) : Floats{};
  return lane_sum(total);
}

// 32 random bits for each of these tokens, as in ops/draws.py.
INLINE Words noise(uint64_t key, Words tokens) {
  Words z = tokens + uint32_t(key);
  z = (z ^ z >> 17) * 0xed5ad4bb + uint32_t(key >> 32);
  z = (z ^ z >> 11) * 0xac4c1b51;
  z = (z ^ z >> 15) * 0x31848bab;
  return z ^ z >> 14;
}

// An exponential race among the weights above `bound`: the largest weight / -log(1 - u) wins. Each token's noise is
// its own, so the winner does not depend on the order of the tokens, and a small change of the weights rarely
// changes it.
INLINE int32_t race(const float* weights, int64_t padded, float bound, uint64_t key) {
  int32_t winner = -1;
  double best = 0;
  Floats to_beat{};  // for each unit of the noise's top 24 bits; a little low, so that rounding cannot hide a winner
  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats w = load(weights + i);
    const Words bits = noise(key, Words(lane_numbers() + int32_t(i)));
    // -log(1 - u) is at least u, so most tokens need no logarithm.
    uint64_t hopeful = lanes_above(w, max(to_floats(Ints(bits >> 8)) * to_beat, splat(bound)));
    for (; hopeful; hopeful &= hopeful - 1) {
      const int lane = __builtin_ctzll(hopeful);
      const double pace = weights[i + lane] / -__builtin_log1p(-(bits[lane] + 0.5) * 0x1p-32);
      if (pace > best) best = pace, winner = int32_t(i + lane), to_beat = splat(float(best * 0x1.fffp-25));
    }
  }
  return winner;
}

void sample(Pool& pool, Rows logits, const Draw* draws, int64_t count, const Edit* edits, const uint32_t* masks,
            int32_t* tokens) {
  run_tasks(pool, count, [&](int64_t index, char* scratch) {
    const Draw draw = draws[index];
    float* x = thread_scratch(scratch).take<float>(logits.width);
    const int64_t padded = copy_padded(logits[draw.row], logits.width, x);
    for (int64_t e = draw.first_edit; e < draw.first_edit + draw.edits; ++e) {
      float& logit = x[edits[e].token];
      logit = (logit > 0 ? logit / edits[e].penalty : logit * edits[e].penalty) + edits[e].offset;
    }
    for (int64_t i = 0; i < padded && draw.mask >= 0; i += LANES) {
      const Words bits = (Words{} + (masks[draw.mask + i / 32] >> i % 32)) >> Words(lane_numbers());
      store(x + i, (bits & 1) != 0 ? load(x + i) : splat(-INF));
    }
    const Peak peak(x, padded);
    tokens[index] = peak.index;
    if (draw.temperature == 0 || peak.index < 0) return;
    for (int64_t i = 0; i < padded; i += LANES) store(x + i, exp((load(x + i) - peak.value) / draw.temperature));
    const bool top_k = draw.top_k > 0 && draw.top_k < logits.width;
    const float total = keep_from(x, padded, max(draw.min_p, top_k ? kth_largest(x, padded, draw.top_k) : 0.0f));
    // Whoever wins among all tokens also wins among any that include it, so top-p's edge need not be found. A winner
    // that lies past the edge rules out every token that weighs no more, and the race is run again.
    float weight = 0;
    do {
      weight = x[tokens[index] = race(x, padded, weight, draw.key)];
    } while (draw.top_p < 1 && weight < 1 && weight_above(x, padded, weight) >= draw.top_p * total);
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
