// Kernels that treat each row by itself: copies, the embedding lookup, norms and rotary position embeddings (RoPE).

// Looks up a row of `table` for each index, and repeats it as often as fits the width of `out`. A row whose index is
// negative is copied from `input_embeddings` instead.
void take_rows(ThreadPool& thread_pool, RowsOf<char> table, Format format, const int32_t* indices,
               Rows input_embeddings, Rows out) {
  const int64_t width = table.width / bytes_of(format);
  for_each_part(thread_pool, out.count, out.width / width, width, [&](int64_t row, int64_t copy) {
    for (int64_t i = 0; i < width; i += LANES)
      store(out[row] + copy * width + i,
            indices[row] < 0 ? load(input_embeddings[row] + i) : load_as(format, table[indices[row]], i));
  });
}

void copy_blocks(ThreadPool& thread_pool, RowsOf<char> memory, const int32_t* source, const int32_t* target,
                 int64_t count) {
  run_tasks(thread_pool, count,
            [&](int64_t i, char*) { __builtin_memcpy(memory[target[i]], memory[source[i]], memory.width); });
}

// Applies RMSNorm to each head of `width` values in a row.
void rms_norm(ThreadPool& thread_pool, Rows x, const float* weight, int64_t width, double eps, Rows out) {
  for_each(thread_pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < x.width; i += width) normalize(x[row] + i, weight, width, eps, out[row] + i);
  });
}

void add_rms_norm(ThreadPool& thread_pool, Rows residual, Rows update, const float* weight, double eps, Rows out) {
  for_each(thread_pool, residual.count, residual.width, [&](int64_t row, char*) {
    float* x = residual[row];
    for (int64_t i = 0; i < residual.width; i += LANES) store(x + i, load(x + i) + load(update[row] + i));
    normalize(x, weight, residual.width, eps, out[row]);
  });
}

void add_layer_norm(ThreadPool& thread_pool, Rows residual, Rows update, const float* weight, const float* bias,
                    double eps, Rows out) {
  for_each(thread_pool, residual.count, residual.width, [&](int64_t row, char*) {
    float* x = residual[row];
    float* to = out[row];
    for (int64_t i = 0; i < residual.width; i += LANES) {
      store(x + i, load(x + i) + load(update[row] + i));
      store(to + i, load(x + i));
    }
    subtract_mean(to, residual.width);
    normalize(to, weight, residual.width, eps, to);
    for (int64_t i = 0; i < residual.width; i += LANES) store(to + i, load(to + i) + load(bias + i));
  });
}

// Applies RMSNorm to each head of `width` values, and multiplies by sigmoid(gate) or SiLU(gate).
void gated_norm(ThreadPool& thread_pool, Rows x, Rows gate, const float* weight, int64_t width, double eps,
                int64_t is_silu, Rows out) {
  const auto gate_activation = [=](Floats gate) { return is_silu ? silu(gate) : sigmoid(gate); };
  for_each_part(thread_pool, x.count, x.width / width, 2 * width, [&](int64_t row, int64_t head) {
    float* to = out[row] + head * width;
    normalize(x[row] + head * width, weight, width, eps, to);
    for (int64_t i = 0; i < width; i += LANES)
      store(to + i, load(to + i) * gate_activation(load(gate[row] + head * width + i)));
  });
}

// Fills each row of `out` with the cosines and then the sines of angle_of(row, pair).
template <class Angle>
INLINE void write_angles(ThreadPool& thread_pool, Rows out, const Angle& angle_of) {
  const int64_t half = out.width / 2;
  for_each(thread_pool, out.count, 32 * half, [&](int64_t row, char*) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = angle_of(row, i);
      out[row][i] = __builtin_cosf(angle);
      out[row][half + i] = __builtin_sinf(angle);
    }
  });
}

void rotary_angles(ThreadPool& thread_pool, const float* frequencies, Batch batch, Rows out) {
  write_angles(thread_pool, out, [&](int64_t row, int64_t i) { return float(batch.position(row)) * frequencies[i]; });
}

// Computes the angles of multimodal RoPE (M-RoPE). `positions` has a column for each axis, and `frequencies` is
// [axes][pairs].
void axial_angles(ThreadPool& thread_pool, Rows positions, Rows frequencies, Rows out) {
  write_angles(thread_pool, out, [&](int64_t row, int64_t i) {
    float angle = 0;
    for (int64_t axis = 0; axis < frequencies.count; ++axis) angle += positions[row][axis] * frequencies[axis][i];
    return angle;
  });
}

template <class T>
INLINE void rotate_pairs(float* x, const float* angle, int64_t half) {
  const T a = load<T>(x);
  const T b = load<T>(x + half);
  const T cos = load<T>(angle);
  const T sin = load<T>(angle + half);
  store(x, a * cos - b * sin);
  store(x + half, b * cos + a * sin);
}

// Rotates the pairs (i, i + half) of one head, for each i below `half`.
INLINE void rotate_head(float* head, const float* angle, int64_t half) {
  int64_t i = 0;
  for (; i + LANES <= half; i += LANES) rotate_pairs<Floats>(head + i, angle + i, half);
  for (; i < half; ++i) rotate_pairs<float>(head + i, angle + i, half);
}

// Applies RoPE in place, to every head of `dim` values.
void rotate(ThreadPool& thread_pool, Rows x, Rows angles, int64_t dim) {
  for_each(thread_pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t first = 0; first < x.width; first += dim) rotate_head(x[row] + first, angles[row], angles.width / 2);
  });
}
