// Number formats: rounding values into them, and reading them back as float32.

enum Format : int64_t { FLOAT32, BFLOAT16, INT8, FP8, INT4, GGUF };  // The last two are only for weights.

constexpr int64_t bytes_of(Format format) { return format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1; }

// Rounds to the nearest BF16 value, with ties to even. The result is in the high half of each word.
INLINE Words round_bf16(Floats x) {
  const Words bits = Words(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// In load_as, store_as and rounded_as, the format must be FLOAT32 or BFLOAT16.
INLINE Floats load_as(Format format, const char* row, int64_t i) {
  return format == FLOAT32 ? load(row + 4 * i) : Floats(load_halves(row + 2 * i) << 16);
}

INLINE void store_as(Format format, char* row, int64_t i, Floats x) {
  if (format == FLOAT32) store(row + 4 * i, x);
  else store_halves(row + 2 * i, round_bf16(x) >> 16);
}

INLINE Floats rounded_as(Format format, Floats x) { return format == FLOAT32 ? x : Floats(round_bf16(x)); }

// The next two round the operands of a BF16 product. They may flush denormals to zero, as the product does anyway.
// This one rounds `low` into the low half of each word, and `high` into the high half.
INLINE Words pair_bf16(Floats low, Floats high) {
#ifdef HAS_BF16_DOT
  return convert_bf16_pairs(low, high);
#else
  return round_bf16(low) >> 16 | round_bf16(high);
#endif
}

INLINE void store_operand(Format format, char* row, int64_t i, Floats x) {
#ifdef HAS_BF16_DOT
  if (format == BFLOAT16) return store_bf16(row + 2 * i, x);
#endif
  store_as(format, row, i, x);
}

// FP8 is E4M3. Its exponent bias is 7 where float32's is 127, and below 2^-6 it is subnormal, in steps of 2^-9. In
// vectors, each FP8 code is a byte that has been sign-extended to its lane.
constexpr int FP8_REBIAS = (127 - 7) << 3;

INLINE Ints encode_fp8(Floats x) {
  const Words bits = Words(abs(x));
  const Ints normal = Ints((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - FP8_REBIAS;
  return (abs(x) < 0x1p-6f ? nearest_int(abs(x) * 512.0f) : normal) | (Ints(x) >> 31 & -128);
}

INLINE Floats decode_fp8(Ints code) {
  const Ints size = code & 127;
  const Floats magnitude = size < 8 ? to_floats(size) * 0x1p-9f : Floats((size + FP8_REBIAS) << 20);
  return Floats(Words(magnitude) | (Words(code) & 0x80000000));
}

// Does the stages of the fast Hadamard transform that combine lanes of the same vector.
template <int DISTANCE = 1>
INLINE Floats butterflies_within_vector(Floats x) {
  if constexpr (DISTANCE == LANES) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & DISTANCE) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies_within_vector<2 * DISTANCE>(fma(x, signs, exchange<DISTANCE>(x)));
  }
}

template <int SIZE>
INLINE void hadamard_groups(const float* x, int64_t width, float* out) {
  constexpr int VECTORS = SIZE / LANES;
  for (int64_t i = 0; i < width; i += SIZE) {
    Floats v[VECTORS];
    for (int j = 0; j < VECTORS; ++j) v[j] = butterflies_within_vector(load(x + i + j * LANES));
#pragma GCC unroll 4
    for (int distance = 1; distance < VECTORS; distance *= 2)
      for (int j = 0; j < VECTORS; ++j) {
        if (j & distance) continue;
        const Floats a = v[j];
        const Floats b = v[j | distance];
        v[j] = a + b;
        v[j | distance] = a - b;
      }
    for (int j = 0; j < VECTORS; ++j) store(out + i + j * LANES, v[j]);
  }
}

// Returns the largest power of two that divides `width`, up to 64.
INLINE int64_t hadamard_size(int64_t width) { return min<int64_t>(64, width & -width); }

// Multiplies each group of hadamard_size(width) values by the unnormalised Hadamard matrix of that size. This rotation
// spreads an outlier over its group, so that one scale can serve a whole row. `out` may be x.
void hadamard(const float* x, int64_t width, float* out) {
  if (hadamard_size(width) == 64) hadamard_groups<64>(x, width, out);
  else if (hadamard_size(width) == 32) hadamard_groups<32>(x, width, out);
  else hadamard_groups<16>(x, width, out);
}

// Returns the largest magnitude in a row, but never zero. If the row holds a NaN it returns NaN: rounding to integers
// would hide the NaN, so the row's scale carries it instead.
INLINE float max_abs(const float* x, int64_t width) {
  Ints magnitudes{};  // Compared as integers, magnitudes keep their order, and a NaN is the largest.
  for (int64_t i = 0; i < width; i += LANES) magnitudes = max(Ints(abs(load(x + i))), magnitudes);
  return max(1e-30f, lane_max(Floats(magnitudes))) + lane_sum(Floats(magnitudes) * 0.0f);
}

// Quantises a row to INT8 and returns its scale. The row is rotated into `rotated`, which may be x, and rounded into
// [-127, 127]. Then `shift` is added.
INLINE float quantize_row(const float* x, int64_t width, int shift, float* rotated, char* out) {
  hadamard(x, width, rotated);
  const float largest = max_abs(rotated, width);
  const float factor = 127.0f / largest;
  for (int64_t i = 0; i < width; i += LANES) store_bytes(out + i, nearest_int(load(rotated + i) * factor) + shift);
  return largest / 127.0f;
}

// Returns the size of one entry of a paged cache. An 8-bit entry ends with its float32 scale. INT8 entries are stored
// rotated and are never rotated back. Instead, attention rotates its queries into their basis, and its outputs out of
// it.
INLINE int64_t entry_bytes(Format format, int64_t width) { return width * bytes_of(format) + (format >= INT8 ? 4 : 0); }

INLINE void encode_entry(Format format, const float* x, int64_t width, float* scratch, char* entry) {
  if (format == INT8) {
    store(entry + width, quantize_row(x, width, 0, scratch, entry));
  } else if (format == FP8) {
    const float largest = max_abs(x, width);
    const float factor = 448.0f / largest;
    for (int64_t i = 0; i < width; i += LANES) store_bytes(entry + i, encode_fp8(load(x + i) * factor));
    store(entry + width, largest / 448.0f);
  } else {
    for (int64_t i = 0; i < width; i += LANES) store_as(format, entry, i, load(x + i));
  }
}

// Writes x times `factor`, rotated into the basis of an INT8 cache or back out of it: the same matrix does both. Caches
// in other formats are not rotated.
INLINE void change_basis(Format format, const float* x, int64_t width, float factor, float* out) {
  if (format == INT8) {
    hadamard(x, width, out);
    x = out;
    factor /= float(hadamard_size(width));
  }
  for (int64_t i = 0; i < width; i += LANES) store(out + i, load(x + i) * factor);
}

// Reads one entry of a paged cache as float32 vectors.
template <Format FORMAT>
struct CacheEntry {
  const char* data;
  float scale;

  INLINE CacheEntry(const char* data, int64_t width)
      : data(data), scale(FORMAT >= INT8 ? load<float>(data + width) : 1.0f) {}

  INLINE Floats operator[](int64_t i) const {
    if constexpr (FORMAT == INT8) return to_floats(load_bytes(data + i)) * scale;
    else if constexpr (FORMAT == FP8) return decode_fp8(load_bytes(data + i)) * scale;
    else return load_as(FORMAT, data, i);
  }

  // Returns the values from index i on as BF16 in the low half of each word, and another entry's in the high half.
  INLINE Words paired_with(const CacheEntry& other, int64_t i) const {
    if constexpr (FORMAT == BFLOAT16) return load_halves(data + 2 * i) | load_halves(other.data + 2 * i) << 16;
    else return pair_bf16((*this)[i], other[i]);
  }
};

// Calls `body` with the format as a compile-time constant, so that its loops do not branch on the format.
template <class Body>
INLINE void with_format(Format format, const Body& body) {
  if (format == FLOAT32) body(std::integral_constant<Format, FLOAT32>());
  else if (format == BFLOAT16) body(std::integral_constant<Format, BFLOAT16>());
  else if (format == INT8) body(std::integral_constant<Format, INT8>());
  else body(std::integral_constant<Format, FP8>());
}

// Returns a cache entry as a row of OPERAND values. An entry in another format is converted into `staging`.
template <Format OPERAND>
INLINE const char* entry_as(Format stored, const char* data, int64_t width, char* staging) {
  if (stored == OPERAND) return data;
  with_format(stored, [=](auto format) {
    const CacheEntry<format> entry(data, width);
    for (int64_t i = 0; i < width; i += LANES) store_operand(OPERAND, staging, i, entry[i]);
  });
  return staging;
}
