// Multiplies blocks of prepared rows by one panel of weights, with the microkernel that suits the formats, the
// instruction set and the number of rows.

// With at least this many rows, INT4 weights are dequantised to INT8 once for all the tiles, and not by each tile.
constexpr int64_t ROWS_TO_EXPAND = 3 * TILE_ROWS;

#if defined(HAS_ACC16)
constexpr int MAX_BLOCK_ROWS = 24;
#elif defined(HAS_AMX)
constexpr int MAX_BLOCK_ROWS = AMX_BLOCK_ROWS;
#else
constexpr int MAX_BLOCK_ROWS = TILE_ROWS;
#endif

class PanelProduct {
 public:
  // `count` is the number of rows in all the blocks together.
  PanelProduct(const Matrix& matrix, const Panel& panel, int64_t count)
      : storage_(matrix.storage), precision_(matrix.precision), strips_(panel.strips), next_(panel.next.data) {
    const int64_t stored_bytes = matrix.lines() * LINE;
    tile_.strips = matrix.strip(panel.group, panel.first_strip);
    tile_.strip_bytes = stored_bytes;
    tile_.lines = storage_ == INT4 ? matrix.columns / 8 : matrix.lines();
#ifdef HAS_ACC16
    if (storage_ == INT4) int4_.fill(tile_, strips_, count, next_, panel.scratch);
    uses_acc16_ = storage_ == INT8 && count >= Acc16Panel::MIN_ROWS && matrix.columns >= MIN_COLUMNS_FOR_ACC16 &&
                  acc16_.fill(tile_, strips_, count, next_, panel.scratch);
    if (precision_ == INT8) block_rows_ = uses_acc16_ || storage_ == INT4 ? MAX_BLOCK_ROWS : WIDENING_ROWS;
#else
    if (storage_ == INT4 && count >= ROWS_TO_EXPAND) expand_int4(matrix.columns, panel.scratch);
#endif
#ifdef HAS_AMX
    const int64_t expanded_bytes = storage_ == matrix.storage ? 0 : strips_ * tile_.strip_bytes;
    if (storage_ == INT8 && count >= MIN_ROWS_FOR_AMX && matrix.columns % AMX_COLUMNS == 0 &&
        expanded_bytes + AMX_BLOCK_ROWS * AmxTiles::staging_stride(matrix.columns) <= THREAD_SCRATCH_BYTES) {
      block_rows_ = AMX_BLOCK_ROWS;
      amx_staging_ = panel.scratch + expanded_bytes;
    }
#endif
    // The first block reads the panel from memory, and the others read it from the CPU cache. The prefetches of the
    // next panel are spread over all of the blocks, which keeps the memory busy while they compute.
    line_share_ = ceil_div(stored_bytes, tile_.lines);
    blocks_left_ = ceil_div(count, block_rows_);
    unfetched_ = next_ ? line_share_ : 0;
    tile_.prefetch_step = ceil_div(line_share_, blocks_left_);
  }

  // Returns the height of the next block. Blocks are of nearly equal height: 16 rows become 5, 5 and 6.
  int64_t next_height(int64_t rows_left) const {
#ifdef HAS_ACC16
    if (block_rows_ == MAX_BLOCK_ROWS) return min(rows_left, block_rows_);  // Such a block consists of whole tiles.
#endif
    return rows_left / blocks_left_;
  }

  // Writes the products of the next block of rows to `out`, which is [height][PANEL]. INT8 products are int32 sums.
  __attribute__((noinline)) void multiply(const char* const* rows, int64_t height, float* out) {
    tile_.rows = rows;
    tile_.out = out;
    tile_.prefetch = unfetched_ > 0 ? next_ + (line_share_ - unfetched_) * tile_.lines * strips_ : nullptr;
    unfetched_ -= tile_.prefetch_step;
    --blocks_left_;
    if (precision_ == INT8) multiply_integers(height);
    else if (storage_ == FLOAT32) multiply_with<FloatDot>(height);
    else if (precision_ == FLOAT32) multiply_with<WideningDot>(height);
    else multiply_with<Bf16Dot>(height);
  }

 private:
  template <class Dot>
  INLINE void multiply_with(int64_t height) {
    tile_.row_step = Dot::STEP_BYTES;
    multiply_panel<Dot>(tile_, height, strips_);
  }

#ifdef HAS_ACC16
  INLINE void multiply_integers(int64_t height) {
    if (storage_ == INT4) {
      int4_.multiply(tile_, height);
    } else if (uses_acc16_) {
      acc16_.multiply(tile_, height);
      add_outliers(tile_, height, strips_, false);
    } else {
      multiply_line_by_line(tile_, height, strips_);
    }
  }
#else
  INLINE void multiply_integers(int64_t height) {
#if defined(HAS_AMX)
    if (amx_staging_) return amx_.multiply(tile_, height, strips_, amx_staging_);
#elif defined(HAS_I8MM)
    if (storage_ == INT8 && height > 1) return multiply_i8mm(tile_, height, strips_);
#endif
    if (storage_ == INT4) multiply_with<Int4Dot>(height);
    else multiply_with<Int8Dot>(height);
  }

  void expand_int4(int64_t columns, char* scratch) {
    const int64_t int8_bytes = columns * STRIP;
    if (strips_ * int8_bytes > THREAD_SCRATCH_BYTES) return;
    for (int64_t s = 0; s < strips_; ++s)
      dequantize_strip(tile_.strips + s * tile_.strip_bytes, columns, scratch + s * int8_bytes);
    storage_ = INT8;
    tile_.strips = scratch;
    tile_.strip_bytes = int8_bytes;
    tile_.lines = columns / 4;
  }
#endif

  Format storage_;
  const Format precision_;
  const int64_t strips_;
  const char* const next_;
  Tile tile_{};
  int64_t block_rows_ = TILE_ROWS;
  int64_t blocks_left_;
  int64_t line_share_;  // The bytes of each strip of the next panel to prefetch, for each line of this one.
  int64_t unfetched_;   // How much of that share is left.
#if defined(HAS_ACC16)
  Acc16Panel acc16_;
  Int4Panel int4_;
  bool uses_acc16_;
#elif defined(HAS_AMX)
  AmxTiles amx_;
  char* amx_staging_ = nullptr;  // This is null if the product does not use AMX.
#endif
};
