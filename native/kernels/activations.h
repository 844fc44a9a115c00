// Element-wise kernels that follow a matrix product: biases, activation functions and gates.

enum Activation : int64_t { NO_ACTIVATION, GELU, TANH_GELU };

// The exact GELU. The tail of the normal distribution comes from formula 7.1.26 of Abramowitz and Stegun, whose error
// is about 1e-7.
INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678f;
  const Floats t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// The tanh approximation of GELU. It uses the identity (1 + tanh(y)) / 2 = sigmoid(2y).
INLINE Floats tanh_gelu(Floats x) { return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x)); }

void activate(ThreadPool& thread_pool, Rows x, const float* bias, Activation activation, Rows out) {
  for_each(thread_pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < x.width; i += LANES) {
      const Floats y = load(x[row] + i) + load(bias + i);
      store(out[row] + i, activation == GELU ? gelu(y) : activation == TANH_GELU ? tanh_gelu(y) : y);
    }
  });
}

void scale(ThreadPool& thread_pool, Rows x, double factor, Rows out) {
  for_each(thread_pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < x.width; i += LANES) store(out[row] + i, load(x[row] + i) * float(factor));
  });
}

void sigmoid_gate(ThreadPool& thread_pool, Rows x, Rows gates, Rows out) {
  for_each(thread_pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < x.width; i += LANES) store(out[row] + i, load(x[row] + i) * sigmoid(load(gates[row] + i)));
  });
}

void gate(ThreadPool& thread_pool, Rows gates, Rows up, double limit, Rows out) {
  for_each(thread_pool, up.count, up.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < up.width; i += LANES)
      store(out[row] + i, clamped_swiglu(load(gates[row] + i), load(up[row] + i), limit));
  });
}
