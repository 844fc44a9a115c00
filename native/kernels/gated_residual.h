// Gated residual streams, as Qwen3.8-Flash-Next has them. A row holds several streams of equal width, side by side.
//
// Streams and columns are independent, so these kernels cut a row into parts. One token then uses several threads.

// Applies RMSNorm to each of a row's `groups` parts. `weight` is as wide as the whole row.
void grouped_rms_norm(ThreadPool& thread_pool, Rows x, const float* weight, int64_t groups, double eps, Rows out) {
  const int64_t width = x.width / groups;
  for_each_part(thread_pool, x.count, groups, width, [&](int64_t row, int64_t group) {
    const int64_t first = group * width;
    normalize(x[row] + first, weight + first, width, eps, out[row] + first);
  });
}

// Writes the sum over the streams of each value times the sigmoid of its gate.
void mix_streams(ThreadPool& thread_pool, Rows streams, Rows gates, Rows out) {
  constexpr int64_t PIECE_WIDTH = 256;
  const int64_t pieces = ceil_div(out.width, PIECE_WIDTH);
  for_each_part(thread_pool, out.count, pieces, 2 * streams.width / pieces, [&](int64_t row, int64_t piece) {
    const float* x = streams[row];
    const float* gate = gates[row];
    for (int64_t i = piece * PIECE_WIDTH, end = min(out.width, i + PIECE_WIDTH); i < end; i += LANES) {
      Floats sum{};
      for (int64_t at = i; at < streams.width; at += out.width) sum = fma(sigmoid(load(gate + at)), load(x + at), sum);
      store(out[row] + i, sum);
    }
  });
}

// Adds `update` to each stream in place. Unless `gates` has no data, stream s gets it times 2 * sigmoid(gates[s]).
void add_to_streams(ThreadPool& thread_pool, Rows streams, Rows update, Rows gates) {
  const int64_t width = update.width;
  for_each_part(thread_pool, streams.count, streams.width / width, width, [&](int64_t row, int64_t stream) {
    const Floats weight = splat(gates.data ? 2.0f * sigmoid(gates[row][stream]) : 1.0f);
    float* x = streams[row] + stream * width;
    const float* y = update[row];
    for (int64_t i = 0; i < width; i += LANES) store(x + i, fma(weight, load(y + i), load(x + i)));
  });
}

// Writes `value` once for each stream, times a gate that says how well that stream's query matches its key.
void gate_by_similarity(ThreadPool& thread_pool, Rows queries, Rows keys, Rows value, Rows out) {
  const int64_t width = value.width;
  for_each_part(thread_pool, out.count, out.width / width, 3 * width, [&](int64_t row, int64_t stream) {
    const int64_t first = stream * width;
    Floats sum{};
    for (int64_t i = first; i < first + width; i += LANES) sum = fma(load(queries[row] + i), load(keys[row] + i), sum);
    const float score = lane_sum(sum) / __builtin_sqrtf(float(width));
    // With the operands of `max` in this order, a NaN stays.
    const float root = __builtin_sqrtf(max(1e-6f, __builtin_fabsf(score)));
    const float gate = sigmoid(root * float((score > 0) - (score < 0)));
    for (int64_t i = 0; i < width; i += LANES) store(out[row] + first + i, load(value[row] + i) * gate);
  });
}
