// Number formats: rounding into them and reading them back.

enum Format : int64_t { FLOAT32, BFLOAT16, INT8, FP8, INT4 };  // the last is only for weights

constexpr int64_t bytes_of(Format format) { return format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1; }

// The nearest BF16 value, ties to even, in the high half of each word.
INLINE Words round_bf16(Floats x) {
  const Words bits = Words(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// These three take FLOAT32 or BFLOAT16.
INLINE Floats load_as(Format format, const char* row, int64_t i) {
  return format == FLOAT32 ? load(row + 4 * i) : Floats(load_halves(row + 2 * i) << 16);
}

INLINE void store_as(Format format, char* row, int64_t i, Floats x) {
  if (format == FLOAT32) store(row + 4 * i, x);
  else store_halves(row + 2 * i, round_bf16(x) >> 16);
}

INLINE Floats rounded_as(Format format, Floats x) { return format == FLOAT32 ? x : Floats(round_bf16(x)); }

// E4M3 has a bias of 7 to float32's 127, and below 2^-6 it counts in steps of 2^-9. Codes are sign-extended bytes.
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

template <int DISTANCE = 1>
INLINE Floats butterflies_within(Floats x) {
  if constexpr (DISTANCE == LANES) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & DISTANCE) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies_within<2 * DISTANCE>(fma(x, signs, exchange<DISTANCE>(x)));
  }
}

template <int BLOCK>
INLINE void hadamard_blocks(const float* x, int64_t width, float* out) {
  constexpr int VECTORS = BLOCK / LANES;
  for (int64_t i = 0; i < width; i += BLOCK) {
    Floats v[VECTORS];
    for (int j = 0; j < VECTORS; ++j) v[j] = butterflies_within(load(x + i + j * LANES));
#pragma GCC unroll 4
    for (int distance = 1; distance < VECTORS; distance *= 2)
      for (int j = 0; j < VECTORS; ++j) {
        if (j & distance) continue;
        const Floats a = v[j], b = v[j | distance];
        v[j] = a + b, v[j | distance] = a - b;
      }
    for (int j = 0; j < VECTORS; ++j) store(out + i + j * LANES, v[j]);
  }
}

INLINE int64_t rotation_of(int64_t width) { return min<int64_t>(64, width & -width); }

// Multiplies each rotation_of(width) values by the Hadamard matrix of that size, unnormalised. This spreads an
// outlier over its block, so that one scale can serve a whole row. `out` may be x.
void hadamard(const float* x, int64_t width, float* out) {
  if (rotation_of(width) == 64) hadamard_blocks<64>(x, width, out);
  else if (rotation_of(width) == 32) hadamard_blocks<32>(x, width, out);
  else hadamard_blocks<16>(x, width, out);
}

// The largest magnitude, but never zero. Rounding would hide a NaN, so it comes out here and the scale carries it.
INLINE float peak_of(const float* x, int64_t width) {
  Ints peaks{};  // as integers, magnitudes keep their order, and a NaN is the largest
  for (int64_t i = 0; i < width; i += LANES) peaks = max(Ints(abs(load(x + i))), peaks);
  return max(1e-30f, lane_max(Floats(peaks))) + lane_sum(Floats(peaks) * 0.0f);
}

// Rotates a row into `rotated`, which may be x, and rounds it into [-127, 127] + shift. Returns the scale.
INLINE float quantize_row(const float* x, int64_t width, int shift, float* rotated, char* out) {
  hadamard(x, width, rotated);
  const float peak = peak_of(rotated, width), factor = 127.0f / peak;
  for (int64_t i = 0; i < width; i += LANES) store_bytes(out + i, nearest_int(load(rotated + i) * factor) + shift);
  return peak / 127.0f;
}

// An entry of a paged cache. An 8-bit one ends in its float32 scale. INT8 entries are stored rotated and are never
// rotated back: queries are taken into their basis instead, and attention's outputs out of it.
INLINE int64_t entry_bytes(Format format, int64_t width) { return width * bytes_of(format) + (format >= INT8 ? 4 : 0); }

INLINE void encode_entry(Format format, const float* x, int64_t width, float* scratch, char* entry) {
  if (format == INT8) {
    store(entry + width, quantize_row(x, width, 0, scratch, entry));
  } else if (format == FP8) {
    const float peak = peak_of(x, width), factor = 448.0f / peak;
    for (int64_t i = 0; i < width; i += LANES) store_bytes(entry + i, encode_fp8(load(x + i) * factor));
    store(entry + width, peak / 448.0f);
  } else {
    for (int64_t i = 0; i < width; i += LANES) store_as(format, entry, i, load(x + i));
  }
}

// x times `factor`, into the basis of a cache or back out of it: the same matrix does both.
INLINE void change_basis(Format format, const float* x, int64_t width, float factor, float* out) {
  if (format == INT8) hadamard(x, width, out), x = out, factor /= float(rotation_of(width));
  for (int64_t i = 0; i < width; i += LANES) store(out + i, load(x + i) * factor);
}

template <Format FORMAT>
struct Entry {
  const char* data;
  float scale;

  INLINE Entry(const char* data, int64_t width)
      : data(data), scale(FORMAT >= INT8 ? load<float>(data + width) : 1.0f) {}

  INLINE Floats operator[](int64_t i) const {
    if constexpr (FORMAT == INT8) return to_floats(load_bytes(data + i)) * scale;
    else if constexpr (FORMAT == FP8) return decode_fp8(load_bytes(data + i)) * scale;
    else return load_as(FORMAT, data, i);
  }

  // As BF16, in the low half of each word.
  INLINE Words halves(int64_t i) const {
    return FORMAT == BFLOAT16 ? load_halves(data + 2 * i) : round_bf16((*this)[i]) >> 16;
  }
};

// Calls body with the format as a constant, which takes the choice out of its loops.
template <class Body>
INLINE void with_format(Format format, const Body& body) {
  if (format == FLOAT32) body(std::integral_constant<Format, FLOAT32>());
  else if (format == BFLOAT16) body(std::integral_constant<Format, BFLOAT16>());
  else if (format == INT8) body(std::integral_constant<Format, INT8>());
  else body(std::integral_constant<Format, FP8>());
}

// An entry as a row of OPERAND values: itself if it is one already, or else converted in `staging`.
template <Format OPERAND>
INLINE const char* entry_as(Format stored, const char* data, int64_t width, char* staging) {
  if (stored == OPERAND) return data;
  with_format(stored, [=](auto format) {
    const Entry<format> entry(data, width);
    for (int64_t i = 0; i < width; i += LANES) store_as(OPERAND, staging, i, entry[i]);
  });
  return staging;
}
