// Copies, embedding, norms and rotary positions: kernels that treat each row alone.

// out holds as many copies of each looked-up row as fit its width. A negative index takes that row of `given`.
void take_rows(Pool& pool, RowsOf<char> table, Format format, const int32_t* indices, Rows given, Rows out) {
  const int64_t width = table.width / bytes_of(format);
  for_each_part(pool, out.count, out.width / width, width, [&](int64_t row, int64_t copy) {
    for (int64_t i = 0; i < width; i += LANES)
      store(out[row] + copy * width + i,
            indices[row] < 0 ? load(given[row] + i) : load_as(format, table[indices[row]], i));
  });
}

void copy_blocks(Pool& pool, RowsOf<char> memory, const int32_t* source, const int32_t* target, int64_t count) {
  run_tasks(pool, count,
            [&](int64_t i, char*) { __builtin_memcpy(memory[target[i]], memory[source[i]], memory.width); });
}

// Of each head of `width` values.
void rms_norm(Pool& pool, Rows x, const float* weight, int64_t width, double eps, Rows out) {
  for_each(pool, x.count, x.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < x.width; i += width) normalize(x[row] + i, weight, width, eps, out[row] + i);
  });
}

void add_rms_norm(Pool& pool, Rows residual, Rows update, const float* weight, double eps, Rows out) {
  for_each(pool, residual.count, residual.width, [&](int64_t row, char*) {
    float* x = residual[row];
    for (int64_t i = 0; i < residual.width; i += LANES) store(x + i, load(x + i) + load(update[row] + i));
    normalize(x, weight, residual.width, eps, out[row]);
  });
}

void add_layer_norm(Pool& pool, Rows residual, Rows update, const float* weight, const float* bias, double eps,
                    Rows out) {
  for_each(pool, residual.count, residual.width, [&](int64_t row, char*) {
    float *x = residual[row], *to = out[row];
    for (int64_t i = 0; i < residual.width; i += LANES) {
      store(x + i, load(x + i) + load(update[row] + i));
      store(to + i, load(x + i));
    }
    centre(to, residual.width);
    normalize(to, weight, residual.width, eps, to);
    for (int64_t i = 0; i < residual.width; i += LANES) store(to + i, load(to + i) + load(bias + i));
  });
}

// Normalises each head of `width` values and multiplies by sigmoid(gate) or SiLU(gate).
void gated_norm(Pool& pool, Rows x, Rows gate, const float* weight, int64_t width, double eps, int64_t is_silu,
                Rows out) {
  const auto opening = [=](Floats gate) { return is_silu ? silu(gate) : sigmoid(gate); };
  for_each_part(pool, x.count, x.width / width, 2 * width, [&](int64_t row, int64_t head) {
    float* to = out[row] + head * width;
    normalize(x[row] + head * width, weight, width, eps, to);
    for (int64_t i = 0; i < width; i += LANES)
      store(to + i, load(to + i) * opening(load(gate[row] + head * width + i)));
  });
}

// Each row of out is the cosines and then the sines of angle(row, pair).
template <class Angle>
INLINE void write_angles(Pool& pool, Rows out, const Angle& angle_of) {
  const int64_t half = out.width / 2;
  for_each(pool, out.count, 32 * half, [&](int64_t row, char*) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = angle_of(row, i);
      out[row][i] = __builtin_cosf(angle), out[row][half + i] = __builtin_sinf(angle);
    }
  });
}

void rotary_angles(Pool& pool, const float* frequencies, Batch batch, Rows out) {
  write_angles(pool, out, [&](int64_t row, int64_t i) { return float(batch.position(row)) * frequencies[i]; });
}

// `frequencies` has a row for each axis.
void axial_angles(Pool& pool, Rows places, Rows frequencies, Rows out) {
  write_angles(pool, out, [&](int64_t row, int64_t i) {
    float angle = 0;
    for (int64_t axis = 0; axis < frequencies.count; ++axis) angle += places[row][axis] * frequencies[axis][i];
    return angle;
  });
}

template <class T>
INLINE void turn(float* x, const float* angle, int64_t half) {
  const T a = load<T>(x), b = load<T>(x + half), cos = load<T>(angle), sin = load<T>(angle + half);
  store(x, a * cos - b * sin);
  store(x + half, b * cos + a * sin);
}

// Turns the pair (i, i + half) at the start of every head of `dim` values, in place.
void rotate(Pool& pool, Rows x, Rows angles, int64_t dim) {
  const int64_t half = angles.width / 2;
  for_each(pool, x.count, x.width, [&](int64_t row, char*) {
    const float* angle = angles[row];
    for (float *head = x[row], *end = head + x.width; head < end; head += dim) {
      int64_t i = 0;
      for (; i + LANES <= half; i += LANES) turn<Floats>(head + i, angle + i, half);
      for (; i < half; ++i) turn<float>(head + i, angle + i, half);
    }
  });
}
