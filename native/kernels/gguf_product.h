// Multiplies by a panel of a GGUF matrix, and looks up rows of one.

// Everything that the product needs to know of a quantised type.
struct QuantizedType {
  // Writes the product of one row and a whole strip, while it prefetches as many bytes from `next`.
  void (*multiply_row)(const StoredStrip& strip, const ActivationBlock* x, int64_t columns, const char* next,
                       float* out);
  // Decodes the chunk of `columns` columns that starts at column `first`.
  void (*decode)(const StoredStrip& strip, int64_t first, int64_t columns, PrefetchSteps prefetch, DecodedBlock* out);
  GgufMicrokernels microkernels;
  int group_columns;
  bool has_mins;
  int bias;
};

// Decodes some columns of the LANES rows from `lane` on.
template <class Type, class Out>
INLINE void decode_blocks(const StoredStrip& strip, int lane, int64_t first, int64_t columns, Out& out) {
  const Codebook& codebook = *reinterpret_cast<const Codebook*>(strip.codebook);
  StoredBlock block{strip.data + lane * strip.stride + first / Type::COLUMNS * Type::BYTES, strip.stride};
  NO_UNROLL
  for (; columns > 0; columns -= Type::COLUMNS, block.data += Type::BYTES) Type::decode(block, out, codebook);
}

template <class Type>
void multiply_row(const StoredStrip& strip, const ActivationBlock* x, int64_t columns, const char* next, float* out) {
  NO_UNROLL
  for (int lane = 0; lane < STRIP; lane += LANES) {
    RowProduct<Type> product{{x}, next + lane * strip.stride};
    decode_blocks<Type>(strip, lane, 0, columns, product);
    store(out + lane, product.total[0][0]);
  }
}

template <class Type>
void decode_chunk(const StoredStrip& strip, int64_t first, int64_t columns, PrefetchSteps prefetch, DecodedBlock* out) {
  BlockWriter<Type> writer{out, 0, {prefetch.next, ceil_div(prefetch.lines, STRIP_VECTORS)}};
  NO_UNROLL
  for (; writer.lane < STRIP; writer.lane += LANES, writer.next = out)
    decode_blocks<Type>(strip, writer.lane, first, columns, writer);
}

template <class Type>
constexpr QuantizedType QUANTIZED_TYPE = {
    multiply_row<Type>,
    decode_chunk<Type>,
    microkernels_of<GroupProductOf<Type>>(std::make_integer_sequence<int, GGUF_TILE_ROWS - 1>()),
    Type::GROUP,
    Type::HAS_MINS,
    Type::BIAS};

// Takes the number that a type has in a GGUF file. Returns null for the floating-point types.
const QuantizedType* quantized_type(int64_t number) {
  // clang-format off
  switch (number) {
    case 2: return &QUANTIZED_TYPE<Q4_0>;
    case 3: return &QUANTIZED_TYPE<Q4_1>;
    case 6: return &QUANTIZED_TYPE<Q5_0>;
    case 7: return &QUANTIZED_TYPE<Q5_1>;
    case 8: return &QUANTIZED_TYPE<Q8_0>;
    case 10: return &QUANTIZED_TYPE<Q2_K>;
    case 11: return &QUANTIZED_TYPE<Q3_K>;
    case 12: return &QUANTIZED_TYPE<Q4_K>;
    case 13: return &QUANTIZED_TYPE<Q5_K>;
    case 14: return &QUANTIZED_TYPE<Q6_K>;
    case 16: return &QUANTIZED_TYPE<IQ2_XXS>;
    case 17: return &QUANTIZED_TYPE<IQ2_XS>;
    case 18: return &QUANTIZED_TYPE<IQ3_XXS>;
    case 19: return &QUANTIZED_TYPE<IQ1_S>;
    case 20: return &QUANTIZED_TYPE<IQ4_NL>;
    case 21: return &QUANTIZED_TYPE<IQ3_S>;
    case 22: return &QUANTIZED_TYPE<IQ2_S>;
    case 23: return &QUANTIZED_TYPE<IQ4_XS>;
    case 29: return &QUANTIZED_TYPE<IQ1_M>;
    case 39: return &QUANTIZED_TYPE<MXFP4>;
    default: return nullptr;
  }
  // clang-format on
}

constexpr int64_t MAX_GGUF_BLOCK_ROWS = 256;
constexpr int64_t MAX_STRIP_BYTES_TWO_AHEAD = 80 << 10;
constexpr int64_t FLOAT_BLOCK_ROWS = 18;  // This many rows of float32 activations stay in the L2 cache.

// A block of rows, in the forms that the types multiply.
struct GgufRows {
  const ActivationBlock* quantized[MAX_GGUF_BLOCK_ROWS];
  const float* floats[MAX_GGUF_BLOCK_ROWS];
  int64_t count;
};

// Divides some strips into pieces, to be prefetched one after another: a single stream is read fastest.
class StripPrefetcher {
 public:
  // There will be `pieces` calls of `next_piece`. The last quarter of them get nothing, so that the lines can arrive.
  StripPrefetcher(const StoredStrip* strips, int64_t count, int64_t pieces)
      : strip_(strips),
        end_(strips + count),
        lines_(ceil_div(strips->bytes(), ceil_div(3 * (pieces / count), 4) * CHUNK_BLOCKS * LINE)) {}

  // A piece has CHUNK_BLOCKS steps, and may reach a little past the end of its strip.
  PrefetchSteps next_piece() {
    if (strip_ == end_ || !strip_->data) return {};
    const PrefetchSteps piece{strip_->data + offset_, lines_};
    offset_ += lines_ * CHUNK_BLOCKS * LINE;
    if (offset_ >= strip_->bytes()) {
      ++strip_;
      offset_ = 0;
    }
    return piece;
  }

 private:
  const StoredStrip* strip_;
  const StoredStrip* const end_;
  const int64_t lines_;
  int64_t offset_ = 0;
};

class GgufProduct {
 public:
  GgufProduct(const Matrix& matrix, const Panel& panel) : columns_(matrix.columns), num_strips_(panel.strips) {
    const StripStart start = matrix.strip_start(panel.group, panel.first_strip);
    for (int64_t s = 0; s < num_strips_; ++s) {
      strips_[s] = matrix.stored_strip(start, s);
      strips_[num_strips_ + s] = matrix.stored_strip(panel.next, s);
    }
    Workspace scratch = thread_scratch(panel.scratch);
    decoded_ = scratch.allocate<DecodedBlock>(PANEL_STRIPS * CHUNK_BLOCKS);
    out_ = scratch.allocate<float>(MAX_GGUF_BLOCK_ROWS * PANEL);
  }

  // Returns the products as [rows][PANEL]. They are valid until the next call.
  __attribute__((noinline)) const float* multiply(const GgufRows& rows) {
    for (int64_t first = 0, count; first < num_strips_; first += count) {
      const QuantizedType* type = quantized_type(strips_[first].type);
      for (count = 1; first + count < num_strips_ && strips_[first + count].type == strips_[first].type;) ++count;
      if (!type) multiply_floats(rows, first, count);
      else if (rows.count == 1) multiply_one_row(*type, rows.quantized[0], first, count);
      else multiply_quantized(*type, rows, first, count);
    }
    return out_;
  }

 private:
  // These three multiply by `count` strips of one type.
  void multiply_floats(const GgufRows& rows, int64_t first, int64_t count) {
    for_each_tile<FLOAT_BLOCK_ROWS>(rows.count, [&](int64_t first_row, int64_t height) {
      for (int64_t s = first; s < first + count; ++s)
        multiply_float_strip(strips_[s], rows.floats + first_row, height, columns_,
                             first_row ? nullptr : strips_[s + 1].data, out_ + first_row * PANEL + s * STRIP);
    });
  }

  void multiply_one_row(const QuantizedType& type, const ActivationBlock* x, int64_t first, int64_t count) {
    // A strip begins by reading from all its rows, so prefetching must be more than one strip ahead to have reached the
    // last. With long rows, that wait matters less than the room in the L2 cache.
    const int64_t ahead = num_strips_ > 1 && strips_[first].bytes() <= MAX_STRIP_BYTES_TWO_AHEAD ? 2 : 1;
    for (int64_t s = first; s < first + count; ++s) {
      const char* next = strips_[s + ahead].data ? strips_[s + ahead].data : strips_[s].data;
      type.multiply_row(strips_[s], x, columns_, next, out_ + s * STRIP);
    }
  }

  void multiply_quantized(const QuantizedType& type, const GgufRows& rows, int64_t first, int64_t count) {
    for (int64_t r = 0; r < rows.count; ++r)
      for (int64_t c = first * STRIP; c < (first + count) * STRIP; c += LANES) store(out_ + r * PANEL + c, Floats{});
    const bool is_wide = count % GGUF_TILE_STRIPS == 0;
    const int64_t tile_strips = is_wide ? GGUF_TILE_STRIPS : 1;
    const GgufMicrokernel* microkernels = is_wide ? type.microkernels.wide : type.microkernels.narrow;
    const int64_t num_tiles = ceil_div(rows.count, GGUF_TILE_ROWS);
    const int64_t num_calls = ceil_div(columns_, CHUNK_COLUMNS) * (count + num_tiles * (count / tile_strips));
    StripPrefetcher prefetcher(strips_ + first + count, count, num_calls);

    GgufTile tile{};
    tile.bias_shift = bias_shift_of(type.bias);
    for (int64_t column = 0; column < columns_; column += CHUNK_COLUMNS) {
      const int64_t width = min<int64_t>(CHUNK_COLUMNS, columns_ - column);
      for (int64_t s = 0; s < count; ++s)
        type.decode(strips_[first + s], column, width, prefetcher.next_piece(), decoded_ + s * CHUNK_BLOCKS);
      tile.first_block = column / ACTIVATION_BLOCK;
      tile.blocks = width / ACTIVATION_BLOCK;
      for_each_tile<GGUF_TILE_ROWS>(rows.count, [&](int64_t first_row, int64_t height) {
        tile.rows = rows.quantized + first_row;
        for (int64_t s = 0; s < count; s += tile_strips) {
          tile.decoded = decoded_ + s * CHUNK_BLOCKS;
          tile.out = out_ + first_row * PANEL + (first + s) * STRIP;
          tile.prefetch = prefetcher.next_piece();
          microkernels[height - 2](tile);
        }
      });
    }
  }

  const int64_t columns_;
  const int64_t num_strips_;
  StoredStrip strips_[2 * PANEL_STRIPS];  // The panel's strips, and then as many of the next panel.
  DecodedBlock* decoded_;
  float* out_;
};

// Writes one row of a GGUF matrix in float32.
void dequantize_row(const Matrix& matrix, int64_t row, float* out, char* scratch) {
  StoredStrip strip = matrix.stored_strip(matrix.strip_start(0, row / STRIP), 0);
  strip.data += row % STRIP * strip.stride;
  strip.stride = 0;  // So every lane decodes this row.
  const QuantizedType* type = quantized_type(strip.type);
  if (!type) {
    for (int64_t i = 0; i < matrix.columns; i += LANES) store(out + i, load_gguf_floats(strip.type, strip.data, i));
    return;
  }
  DecodedBlock* decoded = thread_scratch(scratch).allocate<DecodedBlock>(CHUNK_BLOCKS);
  for (int64_t first = 0; first < matrix.columns; first += ACTIVATION_BLOCK) {
    if (first % CHUNK_COLUMNS == 0)
      type->decode(strip, first, min<int64_t>(CHUNK_COLUMNS, matrix.columns - first), {}, decoded);
    const DecodedBlock& block = decoded[first % CHUNK_COLUMNS / ACTIVATION_BLOCK];
    int32_t codes[ACTIVATION_BLOCK / 4];
    for (int line = 0; line < ACTIVATION_BLOCK / 4; ++line) codes[line] = block.codes[line][0];
    for (int i = 0; i < ACTIVATION_BLOCK; i += LANES) {
      const int group = i / type->group_columns;
      const Words biased = Words(load_bytes(reinterpret_cast<char*>(codes) + i));
      const Floats values = signed_byte(biased - type->bias, 0) * block.scales[group][0];
      store(out + first + i, type->has_mins ? values - block.mins[group][0] * SUM_FACTOR : values);
    }
  }
}

// Does what `take_rows` does, for an embedding table that is a GGUF matrix.
void take_gguf_rows(ThreadPool& thread_pool, Matrix table, const int32_t* indices, Rows input_embeddings, Rows out) {
  const int64_t width = table.columns;
  for_each(thread_pool, out.count, 4 * out.width, [&](int64_t row, char* scratch) {
    if (indices[row] < 0) __builtin_memcpy(out[row], input_embeddings[row], 4 * width);
    else dequantize_row(table, indices[row], out[row], scratch);
    for (int64_t i = width; i < out.width; i += width) __builtin_memcpy(out[row] + i, out[row], 4 * width);
  });
}
