// The gated delta rule, in its recurrent form for prefill and decode alike:
//
//   u = beta (v - (decay k)^T S);   S = diag(decay) S + k u^T;   o = q^T S
//
// A head's state is stored as strips of 16 value columns, [key][16] each. Columns are independent, so a few strips
// stay in the L1 cache while a run of tokens passes over them.
//
// ReplaySSM: a sequence's last few tokens need not be settled into the stored state. Their (k, decay, u) wait in a
// ring, in float32, and later steps replay them with the same two operations, so no bit changes. Such a step reads
// the state but does not write it, and a token that turns out wrong is simply not replayed.

constexpr int DELTA_TOKENS = 16;

struct DeltaToken {
  float *q, *k, *decay, *decayed_k;  // [dim] each
  const float* v;
  float *out, *kept_update;  // the latter is null unless the token stays unsettled
  float beta;
};

// What passes over a head's strips in one go: entries of the ring, then new tokens.
struct DeltaPass {
  int64_t dim, replay_count = 0, token_count = 0;
  const float* replays[DELTA_TOKENS];  // [k, decay, u][dim] each
  DeltaToken tokens[DELTA_TOKENS];
};

// Takes STRIPS strips from `from` to `to`, which may be the same. One sweep applies a token and reads the state
// for the next. `ahead` are strips to pull into the cache meanwhile, spread over the first two sweeps by their work.
template <int STRIPS>
void advance_strips(float* const* from, float* const* to, float* const* ahead, int64_t column, const DeltaPass& pass) {
  constexpr int VECTORS = STRIPS * STRIP_VECTORS;
  const int64_t dim = pass.dim, replays = pass.replay_count, count = pass.token_count;
  float *source[VECTORS], *state[VECTORS];
  for (int v = 0; v < VECTORS; ++v) {
    source[v] = from[v / STRIP_VECTORS] + v % STRIP_VECTORS * LANES;
    state[v] = to[v / STRIP_VECTORS] + v % STRIP_VECTORS * LANES;
  }
  const bool moves = replays || from != to;
  const float* first_k = count ? pass.tokens[0].decayed_k : pass.replays[0];
  const int64_t early = ahead ? STRIPS * (2 + 2 * replays) / (6 + 2 * replays) : 0;
  Floats recalled[VECTORS] = {};
  for (int64_t i = 0; i < dim; ++i) {
    for (int64_t s = 0; s < early; ++s) __builtin_prefetch(ahead[s] + i * STRIP, 0, 2);
    Floats s[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) s[v] = load(source[v] + i * STRIP);
    for (int64_t r = 0; r < replays; ++r) {
      const float* entry = pass.replays[r];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v)
        s[v] = fma(splat(entry[i]), load(entry + 2 * dim + column + v * LANES), s[v] * entry[dim + i]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      if (moves) store(state[v] + i * STRIP, s[v]);
      recalled[v] = fma(splat(first_k[i]), s[v], recalled[v]);
    }
  }
  for (int64_t t = 0; t < count; ++t, ahead = nullptr) {
    const DeltaToken token = pass.tokens[t];
    const float* next_k = pass.tokens[min(t + 1, count - 1)].decayed_k;
    Floats update[VECTORS], out[VECTORS] = {};
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      update[v] = (load(token.v + column + v * LANES) - recalled[v]) * token.beta;
      if (token.kept_update) store(token.kept_update + column + v * LANES, update[v]);
      recalled[v] = Floats{};
    }
    for (int64_t i = 0; i < dim; ++i) {
      const Floats q = splat(token.q[i]), k = splat(token.k[i]), decay = splat(token.decay[i]), next = splat(next_k[i]);
      if (ahead)
        for (int64_t s = early; s < STRIPS; ++s) __builtin_prefetch(ahead[s] + i * STRIP, 0, 2);
      // Strips are a multiple of 4 KB apart, so a load that followed another strip's store would seem to depend on it.
      Floats s[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) s[v] = fma(k, update[v], load(state[v] + i * STRIP) * decay);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        store(state[v] + i * STRIP, s[v]);
        out[v] = fma(q, s[v], out[v]);
        recalled[v] = fma(next, s[v], recalled[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) store(token.out + column + v * LANES, out[v]);
  }
}

// One task's part of a sequence's state: all of a head's strips, or a share of them.
class HeadState {
 public:
  HeadState(const Slotted& state, const Slotted& ring, const Batch& batch, const Span& span, int64_t head,
            int64_t share, int64_t shares, Workspace& space)
      : state_(state),
        ring_(ring),
        batch_(batch),
        span_(span),
        head_(head),
        dim_(state.entries),
        count_(dim_ / STRIP / shares),
        first_(share * count_),
        strips_(space.take<float*>(count_ + DELTA_STRIPS)) {
    // The list runs on into the next head's strips, which this thread will probably want next.
    for (int64_t s = 0; s < count_ + DELTA_STRIPS; ++s) strips_[s] = strip(span, s);
    for (float*& spare : spares_) spare = space.take<float>(dim_ * STRIP);
    for (int64_t s = 0; s < count_ && span.start == 0; ++s) __builtin_memset(strips_[s], 0, dim_ * STRIP * 4);
  }

  float* ring_entry(int64_t position) const {
    return reinterpret_cast<float*>(ring_.entry(batch_, span_, head_, position % ring_.entries));
  }

  DeltaPass pending_replays() const {
    DeltaPass pass;
    pass.dim = dim_;
    for (int64_t back = span_.pending; back > 0; --back)
      pass.replays[pass.replay_count++] = ring_entry(span_.start - back);
    return pass;
  }

  // Unless it `settles`, the pass works on a copy and the stored state stays as it was.
  void advance(const DeltaPass& pass, bool settles) const {
    for (int64_t s = 0; s < count_;) {
      const bool wide = s + DELTA_STRIPS <= count_;
      const int64_t next = s + (wide ? DELTA_STRIPS : 1);
      (wide ? advance_strips<DELTA_STRIPS> : advance_strips<1>)(strips_ + s, settles ? strips_ + s : spares_,
                                                                span_.rows <= DELTA_TOKENS ? strips_ + next : nullptr,
                                                                (first_ + s) * STRIP, pass);
      s = next;
    }
  }

  void copy_to(const Span& checkpoint) const {
    for (int64_t s = 0; s < count_; ++s) __builtin_memcpy(strip(checkpoint, s), strips_[s], dim_ * STRIP * 4);
  }

 private:
  float* strip(const Span& span, int64_t s) const {
    return reinterpret_cast<float*>(
        state_.entry(batch_, span, min(head_ * dim_ / STRIP + first_ + s, state_.parts - 1), 0));
  }

  const Slotted &state_, &ring_;
  const Batch& batch_;
  const Span& span_;
  const int64_t head_, dim_, count_, first_;
  float **const strips_, *spares_[DELTA_STRIPS];
};

// Writes each span's pending tokens into its stored state. The spans' own rows play no part.
void settle(Pool& pool, Slotted state, Slotted ring, Batch batch) {
  run_tasks(pool, batch.span_count() * ring.parts, [&](int64_t task, char* scratch) {
    Workspace space = thread_scratch(scratch);
    const HeadState head(state, ring, batch, batch.spans[task / ring.parts], task % ring.parts, 0, 1, space);
    if (const DeltaPass pass = head.pending_replays(); pass.replay_count) head.advance(pass, true);
  });
}

// Splitting a head repeats the work on its q, k and gates, so it is only for threads that would be idle.
INLINE int64_t shares_of_a_head(const Pool& pool, const Slotted& state, const Slotted& ring, const Batch& batch) {
  for (const Span* span = batch.spans; span < batch.spans + batch.span_count(); ++span)
    if (span->unsettled && span->pending + span->rows > ring.entries)
      return 1;  // one share would overwrite another's replays
  int64_t shares = 1;
  while (batch.span_count() * ring.parts * shares < pool.threads && state.entries / STRIP % (2 * shares) == 0)
    shares *= 2;
  return shares;
}

INLINE float softplus(float x) { return max(x, 0.0f) + __builtin_log1pf(exp(-__builtin_fabsf(x))); }

// qkv is [rows][2 + sharing][key heads][dim]. `Decay` in ops/types.py has the formulas; no lower bound is given as 0.
void delta_rule(Pool& pool, Rows qkv, Rows forget, Rows beta, const float* log_rate, const float* bias,
                double lower_bound, Slotted state, Slotted ring, Batch batch, Rows out) {
  const int64_t dim = state.entries, heads = beta.width, shares = shares_of_a_head(pool, state, ring, batch);
  const int64_t key_heads = (qkv.width / dim - heads) / 2, sharing = heads / key_heads;

  // A head's values in one row are far from those in the next, and the hardware does not see them coming.
  const auto prepare_token = [&](int64_t row, int64_t head, float* buffer, bool has_later) {
    const float *q = qkv[row] + head / sharing * dim, *k = q + key_heads * dim;
    const float* v = k + (1 + head % sharing) * key_heads * dim;
    if (has_later) {
      for (const float* input : {q, k, v}) prefetch(input + DELTA_TOKENS * qkv.stride, 4 * dim);
      if (lower_bound) prefetch(forget[row + DELTA_TOKENS] + head * dim, 4 * dim);
      prefetch(out[row + DELTA_TOKENS] + head * dim, 4 * dim);
    }
    const DeltaToken token{buffer, buffer + dim,          buffer + 2 * dim, buffer + 3 * dim,
                           v,      out[row] + head * dim, nullptr,          sigmoid(beta[row][head])};
    const float q_factor = 1.0f / __builtin_sqrtf((sum_of_squares(q, dim) + 1e-6f) * float(dim));
    const float k_factor = 1.0f / __builtin_sqrtf(sum_of_squares(k, dim) + 1e-6f), rate = exp(log_rate[head]);
    Floats decay = lower_bound ? Floats{} : exp(splat(-rate * softplus(forget[row][head] + bias[head])));
    for (int64_t i = 0, at = head * dim; i < dim; i += LANES, at += LANES) {
      if (lower_bound) decay = exp(float(lower_bound) * sigmoid(rate * (load(forget[row] + at) + load(bias + at))));
      const Floats unit_k = load(k + i) * k_factor;
      store(token.q + i, load(q + i) * q_factor);
      store(token.k + i, unit_k);
      store(token.decay + i, decay);
      store(token.decayed_k + i, decay * unit_k);
    }
    return token;
  };

  run_tasks(pool, batch.span_count() * heads * shares, [&](int64_t task, char* scratch) {
    const int64_t share = task % shares, head = task / shares % heads;
    const Span& span = batch.spans[task / shares / heads];
    Workspace space = thread_scratch(scratch);
    const HeadState stored(state, ring, batch, span, head, share, shares, space);
    float* buffers = space.take<float>(DELTA_TOKENS * 4 * dim);
    DeltaPass pass = stored.pending_replays();
    const int64_t settled_rows = span.rows - span.unsettled;  // negative if earlier tokens stay unsettled too
    for (int64_t done = 0, saved = 0; done < span.rows; done += pass.token_count, pass.replay_count = 0) {
      const bool settles = done < settled_rows, saves = saved < span.saves;
      const int64_t stop = saves ? batch.save(span, saved).rows : settles ? settled_rows : span.rows;
      pass.token_count = min<int64_t>(DELTA_TOKENS, stop - done);
      for (int64_t t = 0; t < pass.token_count; ++t) {
        pass.tokens[t] =
            prepare_token(span.first_row + done + t, head, buffers + t * 4 * dim, done + t + DELTA_TOKENS < span.rows);
        if (settles) continue;
        float* entry = stored.ring_entry(span.start + done + t);
        pass.tokens[t].kept_update = entry + 2 * dim;
        if (share == 0) __builtin_memcpy(entry, pass.tokens[t].k, 2 * dim * 4);  // k and decay
      }
      stored.advance(pass, settles);
      if (saves && done + pass.token_count == stop) stored.copy_to(batch.save(span, saved++));
    }
  });
}
