// Manifold-constrained hyper-connections (mHC): reading from and writing to four residual streams.

constexpr int STREAMS = 4;
// The gates are the pre weights, the post weights and the mixing matrix.
constexpr int STREAM_GATES = 2 * STREAMS + STREAMS * STREAMS;

// Turns logits into a nearly doubly stochastic matrix, by a softmax and then Sinkhorn iterations.
INLINE void sinkhorn(float (&c)[STREAMS][STREAMS], int64_t iterations, float eps) {
  for (auto& row : c) {
    const float largest = max(max(row[0], row[1]), max(row[2], row[3]));
    for (float& x : row) x -= largest;
  }
  for (int i = 0; i < STREAMS * STREAMS; i += LANES) store(c[i / STREAMS], exp(load(c[i / STREAMS])));
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    // The first pass over the rows completes the softmax, which adds eps to its result and not to its divisor.
    const float in_divisor = iteration ? eps : 0.0f;
    const float in_result = iteration ? 0.0f : eps;
    for (auto& row : c) {
      const float total = (row[0] + row[1]) + (row[2] + row[3]) + in_divisor;
      for (float& x : row) x = x / total + in_result;
    }
    float totals[STREAMS];
    for (int j = 0; j < STREAMS; ++j) totals[j] = (c[0][j] + c[1][j]) + (c[2][j] + c[3][j]) + eps;
    for (auto& row : c)
      for (int j = 0; j < STREAMS; ++j) row[j] /= totals[j];
  }
}

// Computes a sublayer's input: the norm of the streams' sum, weighted by the pre gates. `partials` is
// [rows][pieces][32], and its sum over the pieces is the streams' projection to the gates. `mix` receives the post
// gates and the mixing matrix, for write_streams.
void read_streams(ThreadPool& thread_pool, Rows streams, Rows partials, const float* scale, const float* base,
                  int64_t iterations, double gate_eps, const float* norm_weight, double norm_eps, Rows out, Rows mix) {
  for_each(thread_pool, streams.count, streams.width, [&](int64_t row, char*) {
    const float* x = streams[row];
    const float factor = inverse_rms(x, streams.width, norm_eps);
    float z[STREAM_GATES] = {};
    float pre[STREAMS];
    float mixing[STREAMS][STREAMS];
    for (int64_t piece = 0; piece < partials.width; piece += 2 * STRIP)
      for (int i = 0; i < STREAM_GATES; ++i) z[i] += partials[row][piece + i];
    for (int i = 0; i < STREAM_GATES; ++i) z[i] = z[i] * factor * scale[min(i / STREAMS, 2)] + base[i];
    for (int s = 0; s < STREAMS; ++s) {
      pre[s] = sigmoid(z[s]) + float(gate_eps);
      mix[row][s] = 2.0f * sigmoid(z[STREAMS + s]);
    }
    __builtin_memcpy(mixing, z + 2 * STREAMS, sizeof mixing);
    sinkhorn(mixing, iterations, gate_eps);
    __builtin_memcpy(mix[row] + STREAMS, mixing, sizeof mixing);
    float* to = out[row];
    for (int64_t i = 0, width = out.width; i < width; i += LANES) {
      Floats sum{};
      for (int s = 0; s < STREAMS; ++s) sum = fma(splat(pre[s]), load(x + s * width + i), sum);
      store(to + i, sum);
    }
    normalize(to, norm_weight, out.width, norm_eps, to);
  });
}

// Mixes the streams in place, and adds a sublayer's output to each, weighted by its post gate.
void write_streams(ThreadPool& thread_pool, Rows streams, Rows update, Rows mix) {
  for_each(thread_pool, streams.count, streams.width, [&](int64_t row, char*) {
    float post[STREAMS];
    float mixing[STREAMS][STREAMS];
    float* x = streams[row];
    __builtin_memcpy(post, mix[row], sizeof post);
    __builtin_memcpy(mixing, mix[row] + STREAMS, sizeof mixing);
    const float* y = update[row];
    for (int64_t i = 0, width = update.width; i < width; i += LANES) {
      Floats old[STREAMS];
      for (int s = 0; s < STREAMS; ++s) old[s] = load(x + s * width + i);
      for (int to = 0; to < STREAMS; ++to) {
        Floats sum = load(y + i) * post[to];
        for (int s = 0; s < STREAMS; ++s) sum = fma(splat(mixing[s][to]), old[s], sum);
        store(x + to * width + i, sum);
      }
    }
  });
}

// Writes the norm of the streams' mean.
void merge_streams(ThreadPool& thread_pool, Rows streams, const float* norm_weight, double eps, Rows out) {
  for_each(thread_pool, streams.count, streams.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < out.width; i += LANES) {
      Floats sum{};
      for (int s = 0; s < STREAMS; ++s) sum += load(streams[row] + s * out.width + i);
      store(out[row] + i, sum / float(STREAMS));
    }
    normalize(out[row], norm_weight, out.width, eps, out[row]);
  });
}
