// Vector primitives for AVX-512. They use the VNNI and BF16 dot products, and AMX, where the build enables them.

constexpr int LANES = 16;
// A tile of 6 rows by 4 strips has 24 accumulators, fed by 10 loads. That fits 32 registers and keeps both FMA units
// busy.
constexpr int TILE_ROWS = 6;
constexpr int TILE_STRIPS = 4;
constexpr int DELTA_STRIPS = 4;  // The delta rule updates this many strips of a recurrent state together.

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef __AVX512VNNI__
// VNNI multiplies unsigned by signed bytes, so 128 is added to the activations and its effect is subtracted afterwards.
constexpr Int8Form INT8_FORM = SHIFTED;

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  // This is assembly because, given the intrinsic, GCC copies each accumulator to another register and back every time.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(load<int32_t>(x))), "v"(weights));
  return sum;
}

INLINE Ints dot_codes(Ints sum, Ints codes, const char* x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(_mm512_set1_epi32(load<int32_t>(x))));
  return sum;
}
#else
constexpr Int8Form INT8_FORM = SIGNED;

#define HAS_ACC16
INLINE Ints broadcast_word(const char* from) { return Ints(_mm512_set1_epi32(load<int32_t>(from))); }
INLINE Ints multiply_bytes(Ints a, Ints b) { return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

INLINE Ints multiply_signed_bytes(Ints a, Ints b) {
  const __m512i signed_b = _mm512_mask_sub_epi8(__m512i(b), _mm512_movepi8_mask(__m512i(a)), __m512i{}, __m512i(b));
  return multiply_bytes(Ints(_mm512_abs_epi8(__m512i(a))), Ints(signed_b));
}

INLINE Ints add_byte_squares(Ints sum, Ints x) {
  const __m512i magnitudes = _mm512_abs_epi8(__m512i(x));
  return Ints(_mm512_adds_epu16(__m512i(sum), _mm512_maddubs_epi16(magnitudes, magnitudes)));
}

INLINE bool any_short_above(Ints x, uint16_t bound) {
  return _mm512_cmpgt_epu16_mask(__m512i(x), _mm512_set1_epi16(int16_t(bound)));
}

#include "maddubs.h"
#endif

#ifdef __AMX_INT8__
#define HAS_AMX
#endif

#ifdef __AVX512BF16__
#define HAS_BF16_DOT
INLINE Floats dot_bf16(Floats sum, Ints weights, int32_t activations) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(activations)), "v"(weights));
  return sum;
}

INLINE void store_bf16(void* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }

INLINE Words convert_bf16_pairs(Floats low, Floats high) {
  const Ints sources = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
  return Words(_mm512_permutexvar_epi16(__m512i(sources), __m512i(_mm512_cvtne2ps_pbh(high, low))));
}
#endif

INLINE Words load_halves(const void* from) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))); }
INLINE void store_halves(void* to, Words values) { store(to, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(values))); }
INLINE void store_bytes(void* to, Ints values) { store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values))); }

INLINE uint64_t mask_of_lanes_above(Floats x, Floats bound) { return _mm512_cmp_ps_mask(x, bound, _CMP_GT_OQ); }

INLINE Words load_quads(const void* from, int64_t stride) {
  const auto quad = [=](int index) { return load<__m128i>(static_cast<const char*>(from) + index * stride); };
  __m512i quads = _mm512_maskz_broadcast_i32x4(0xffff, quad(0));
  if (__builtin_constant_p(stride) && stride == 0) return Words(quads);
  quads = _mm512_mask_broadcast_i32x4(quads, 0x00f0, quad(1));
  quads = _mm512_mask_broadcast_i32x4(quads, 0x0f00, quad(2));
  return Words(_mm512_mask_broadcast_i32x4(quads, 0xf000, quad(3)));
}

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#define HAS_WORD_PERMUTE
// One permutation looks up 32 indices among 64 entries. Even for 2,048 entries, a tree of them is faster than loads.
template <int ENTRIES>
INLINE Words permute_halves(const uint16_t* table, Words indices) {
  if constexpr (ENTRIES == 64) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices), load<__m512i>(table + 32)));
  } else {
    const __mmask32 is_in_second_half = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(ENTRIES / 2));
    const Words first = permute_halves<ENTRIES / 2>(table, indices);
    const Words second = permute_halves<ENTRIES / 2>(table + ENTRIES / 2, indices);
    return Words(_mm512_mask_blend_epi16(is_in_second_half, __m512i(first), __m512i(second)));
  }
}

INLINE Floats from_float16(Words x, int half = 0) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x >> 16 * half)));
}

INLINE Floats load_float16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
