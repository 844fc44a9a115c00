// The gated delta rule, in its recurrent form for prefill and decode alike:
//
//   u = beta (v - (decay k)^T S);   S = diag(decay) S + k u^T;   o = q^T S
//
// A head's state is stored as strips of 16 value columns, [key][16] each. Columns are independent, so a few strips
// stay in the L1 cache while a run of tokens passes over them.

constexpr int DELTA_TOKENS = 16, DELTA_STRIPS = LANES == 16 ? 4 : 1;

struct DeltaToken {
  float *q, *k, *decay, *decayed_k;  // [dim] each
  const float* v;
  float* out;
  float beta;
};

// Advances STRIPS strips by `count` tokens. One sweep applies a token and reads the state for the next.
template <int STRIPS>
void advance_strips(float* const* strips, int64_t dim, int64_t column, const DeltaToken* tokens, int64_t count) {
  constexpr int VECTORS = STRIPS * STRIP_VECTORS;
  float* state[VECTORS];
  for (int v = 0; v < VECTORS; ++v) state[v] = strips[v / STRIP_VECTORS] + v % STRIP_VECTORS * LANES;
  Floats recalled[VECTORS] = {};
  for (int64_t i = 0; i < dim; ++i)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v)
      recalled[v] = fma(splat(tokens[0].decayed_k[i]), load(state[v] + i * STRIP), recalled[v]);
  for (int64_t t = 0; t < count; ++t) {
    const DeltaToken token = tokens[t];
    const float* next_k = tokens[min(t + 1, count - 1)].decayed_k;
    Floats update[VECTORS], out[VECTORS] = {};
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      update[v] = (load(token.v + column + v * LANES) - recalled[v]) * token.beta;
      recalled[v] = Floats{};
    }
    for (int64_t i = 0; i < dim; ++i) {
      const Floats q = splat(token.q[i]), k = splat(token.k[i]), decay = splat(token.decay[i]), next = splat(next_k[i]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        const Floats s = fma(k, update[v], load(state[v] + i * STRIP) * decay);
        store(state[v] + i * STRIP, s);
        out[v] = fma(q, s, out[v]);
        recalled[v] = fma(next, s, recalled[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) store(token.out + column + v * LANES, out[v]);
  }
}

// qkv is [rows][3][heads][dim]. The decay is exp(lower_bound * sigmoid(exp(log_rate) * (forget + bias))).
void delta_rule(Pool& pool, Rows qkv, Rows forget, Rows beta, const float* log_rate, const float* bias,
                double lower_bound, Slotted state, Batch batch, Rows out) {
  const int64_t dim = state.entries, heads = beta.width, head_strips = dim / STRIP;
  const int64_t sequences = batch.span_count() * heads;
  // Splitting a head repeats the work on its q, k and gates, so it is only for threads that would be idle.
  int64_t shares = 1;
  while (sequences * shares < pool.threads && head_strips % (2 * shares) == 0) shares *= 2;

  const auto prepare_token = [&](int64_t row, int64_t head, float* buffer) {
    const float *q = qkv[row] + head * dim, *k = q + heads * dim, *gate = forget[row] + head * dim;
    const DeltaToken token{buffer, buffer + dim, buffer + 2 * dim, buffer + 3 * dim,
                           k + heads * dim, out[row] + head * dim, sigmoid(beta[row][head])};
    const float q_factor = 1.0f / __builtin_sqrtf((sum_of_squares(q, dim) + 1e-6f) * float(dim));
    const float k_factor = 1.0f / __builtin_sqrtf(sum_of_squares(k, dim) + 1e-6f), rate = exp(log_rate[head]);
    for (int64_t i = 0; i < dim; i += LANES) {
      const Floats decay = exp(float(lower_bound) * sigmoid(rate * (load(gate + i) + load(bias + head * dim + i))));
      const Floats unit_k = load(k + i) * k_factor;
      store(token.q + i, load(q + i) * q_factor);
      store(token.k + i, unit_k);
      store(token.decay + i, decay);
      store(token.decayed_k + i, decay * unit_k);
    }
    return token;
  };

  run_tasks(pool, sequences * shares, [&](int64_t task, char* scratch) {
    // Heads vary slowest, so that each thread's run holds its share of a long span.
    const int64_t share = task % shares, head = task / shares / batch.span_count();
    const Span& span = batch.spans[task / shares % batch.span_count()];
    const int64_t first_strip = share * head_strips / shares, strip_count = head_strips / shares;
    Workspace space = thread_scratch(scratch);
    float **strips = space.take<float*>(strip_count), *buffers = space.take<float>(DELTA_TOKENS * 4 * dim);
    for (int64_t s = 0; s < strip_count; ++s) {
      strips[s] = reinterpret_cast<float*>(state.entry(batch, span, head * head_strips + first_strip + s, 0));
      if (span.start == 0) __builtin_memset(strips[s], 0, dim * STRIP * 4);
    }
    DeltaToken tokens[DELTA_TOKENS];
    for (int64_t done = 0; done < span.rows; done += DELTA_TOKENS) {
      const int64_t count = min<int64_t>(DELTA_TOKENS, span.rows - done);
      for (int64_t t = 0; t < count; ++t) tokens[t] = prepare_token(span.first_row + done + t, head, buffers + t * 4 * dim);
      int64_t s = 0;
      for (; s + DELTA_STRIPS <= strip_count; s += DELTA_STRIPS)
        advance_strips<DELTA_STRIPS>(strips + s, dim, (first_strip + s) * STRIP, tokens, count);
      for (; s < strip_count; ++s) advance_strips<1>(strips + s, dim, (first_strip + s) * STRIP, tokens, count);
    }
  });
}
