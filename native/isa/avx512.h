// AVX-512, with the VNNI and BF16 dot products where the build enables them.

constexpr int LANES = 16;
// 6 rows by 4 strips is 24 accumulators fed by 10 loads: both multipliers stay busy within 32 registers.
constexpr int TILE_ROWS = 6, TILE_STRIPS = 4;
constexpr int DELTA_STRIPS = 4;  // of a recurrent state, swept together

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef __AVX512VNNI__
// VNNI multiplies unsigned by signed bytes, so activations are shifted up and the shift is taken out afterwards.
constexpr Int8Form INT8_FORM = SHIFTED;

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  // As an intrinsic, GCC copies each accumulator to another register and back on every step.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(load<int32_t>(x))), "v"(weights));
  return sum;
}
#else
constexpr Int8Form INT8_FORM = SPLIT;  // as in avx2.h

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  const __m512i pairs =
      _mm512_maddubs_epi16(_mm512_set1_epi32(load<int32_t>(x)), __m512i(weights ^ load<int32_t>(x + 4)));
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
  return sum;
}
#endif

#ifdef __AVX512BF16__
#define HAS_BF16_DOT
INLINE Floats dot_bf16(Floats sum, Ints weights, int32_t activations) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(activations)), "v"(weights));
  return sum;
}
#endif

INLINE Words load_halves(const void* from) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))); }
INLINE void store_halves(void* to, Words values) { store(to, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(values))); }
INLINE void store_bytes(void* to, Ints values) { store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values))); }

INLINE uint64_t lanes_above(Floats x, Floats bound) { return _mm512_cmp_ps_mask(x, bound, _CMP_GT_OQ); }
