// Embedding, norms and rotary positions: kernels that treat each row alone.

// out holds as many copies of each looked-up row as fit its width.
void take_rows(Pool& pool, RowsOf<char> table, Format format, const int32_t* indices, Rows out) {
  const int64_t width = table.width / bytes_of(format);
  for_each_part(pool, out.count, out.width / width, width, [&](int64_t row, int64_t copy) {
    for (int64_t i = 0; i < width; i += LANES) store(out[row] + copy * width + i, load_as(format, table[indices[row]], i));
  });
}

void rms_norm(Pool& pool, Rows x, const float* weight, double eps, Rows out) {
  for_each(pool, x.count, x.width, [&](int64_t row, char*) { normalize(x[row], weight, x.width, eps, out[row]); });
}

void add_rms_norm(Pool& pool, Rows residual, Rows update, const float* weight, double eps, Rows out) {
  for_each(pool, residual.count, residual.width, [&](int64_t row, char*) {
    float* x = residual[row];
    for (int64_t i = 0; i < residual.width; i += LANES) store(x + i, load(x + i) + load(update[row] + i));
    normalize(x, weight, residual.width, eps, out[row]);
  });
}

// Normalises each head of `width` values and multiplies by sigmoid(gate).
void gated_norm(Pool& pool, Rows x, Rows gate, const float* weight, int64_t width, double eps, Rows out) {
  for_each_part(pool, x.count, x.width / width, 2 * width, [&](int64_t row, int64_t head) {
    float* to = out[row] + head * width;
    normalize(x[row] + head * width, weight, width, eps, to);
    for (int64_t i = 0; i < width; i += LANES) store(to + i, load(to + i) * sigmoid(load(gate[row] + head * width + i)));
  });
}

// Each row of out is the cosines and then the sines of its position's angles.
void rotary_angles(Pool& pool, const float* frequencies, Batch batch, Rows out) {
  const int64_t half = out.width / 2;
  for_each(pool, out.count, 32 * half, [&](int64_t row, char*) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(batch.position(row)) * frequencies[i];
      out[row][i] = __builtin_cosf(angle), out[row][half + i] = __builtin_sinf(angle);
    }
  });
}

// Turns the pair (i, i + half) of every head, in place.
void rotate(Pool& pool, Rows x, Rows angles) {
  const int64_t half = angles.width / 2;
  for_each(pool, x.count, x.width, [&](int64_t row, char*) {
    const float *__restrict cos = angles[row], *__restrict sin = cos + half;
    for (float* head = x[row]; head < x[row] + x.width; head += angles.width)
      for (int64_t i = 0; i < half; ++i) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cos[i] - b * sin[i], head[half + i] = b * cos[i] + a * sin[i];
      }
  });
}
