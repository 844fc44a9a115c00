// Vector primitives for x86 CPUs with AVX2, FMA and F16C. They use AVX-VNNI where the build enables it.

constexpr int LANES = 8;
// A tile has 12 accumulators, which leaves 4 of the 16 registers for operands.
constexpr int TILE_ROWS = 6;
constexpr int TILE_STRIPS = 1;
constexpr int DELTA_STRIPS = 1;  // The delta rule updates this many strips of a recurrent state together.

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Some CPUs broadcast a float as part of the load, but need a vector unit to broadcast an integer.
INLINE Ints broadcast_word(const char* from) { return Ints(_mm256_set1_ps(load<float>(from))); }

#ifdef __AVXVNNI__
constexpr Int8Form INT8_FORM = SHIFTED;  // avx512.h explains this, and why dot_int8 is assembly.

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  // Without the prefix, the assembler would choose AVX-512's encoding of this instruction.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(broadcast_word(x)), "x"(weights));
  return sum;
}

INLINE Ints dot_codes(Ints sum, Ints codes, const char* x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(broadcast_word(x)));
  return sum;
}
#else
constexpr Int8Form INT8_FORM = SIGNED;

#define HAS_ACC16
INLINE Ints multiply_bytes(Ints a, Ints b) { return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

INLINE Ints multiply_signed_bytes(Ints a, Ints b) {
  return multiply_bytes(Ints(_mm256_abs_epi8(__m256i(a))), Ints(_mm256_sign_epi8(__m256i(b), __m256i(a))));
}

INLINE Ints add_byte_squares(Ints sum, Ints x) {
  const __m256i magnitudes = _mm256_abs_epi8(__m256i(x));
  return Ints(_mm256_adds_epu16(__m256i(sum), _mm256_maddubs_epi16(magnitudes, magnitudes)));
}

INLINE bool any_short_above(Ints x, uint16_t bound) {
  const __m256i excess = _mm256_subs_epu16(__m256i(x), _mm256_set1_epi16(int16_t(bound)));
  return !_mm256_testz_si256(excess, excess);
}

#include "maddubs.h"
#endif

INLINE Words load_halves(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }

INLINE void store_halves(void* to, Words values) {
  const __m256i v = __m256i(values);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}

INLINE void store_bytes(void* to, Ints values) {
  const __m256i v = __m256i(values & 0xff);  // Packing saturates, and only each lane's low byte is wanted.
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

INLINE uint64_t mask_of_lanes_above(Floats x, Floats bound) { return _mm256_movemask_ps(Floats(x > bound)); }

INLINE Words load_quads(const void* from, int64_t stride) {
  return Words(_mm256_set_m128i(load<__m128i>(static_cast<const char*>(from) + stride), load<__m128i>(from)));
}

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

template <int ENTRIES>
INLINE void look_up_halves(const uint16_t* table, Words indices, Words& low, Words& high) {
#ifdef GATHER
  low = Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices & 0xffff), 2));
  high = Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices >> 16), 2));
#else
  look_up_halves_one_by_one(table, indices, low, high);
#endif
}

INLINE Floats from_float16(Words x) {
  __m128i halves;
  store_halves(&halves, x & 0xffff);
  return _mm256_cvtph_ps(halves);
}
