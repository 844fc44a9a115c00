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

// Broadcasts and blends are twice as fast as AVX2's gather instruction on AMD's CPUs, and on many of Intel's.
template <class Address>
INLINE Words gather_words(const Address& address) {
  const auto word = [&](int lane) { return _mm256_broadcast_ss(reinterpret_cast<const float*>(address(lane))); };
  const auto pair = [&](int lane) { return _mm256_blend_ps(word(lane), word(lane + 1), 0xaa); };
  return Words(_mm256_blend_ps(_mm256_blend_ps(pair(0), pair(2), 0xcc), _mm256_blend_ps(pair(4), pair(6), 0xcc), 0xf0));
}

template <class Address>
INLINE void gather_word_pairs(const Address& address, Words& first, Words& second) {
  const auto words = [&](int lane) {
    return __m256(_mm256_broadcast_sd(reinterpret_cast<const double*>(address(lane))));
  };
  const auto pair = [&](int lane) { return _mm256_blend_ps(words(lane), words(lane + 1), 0xcc); };
  const __m256 lanes_0145 = _mm256_blend_ps(pair(0), pair(4), 0xf0);
  const __m256 lanes_2367 = _mm256_blend_ps(pair(2), pair(6), 0xf0);
  first = Words(_mm256_shuffle_ps(lanes_0145, lanes_2367, 0x88));
  second = Words(_mm256_shuffle_ps(lanes_0145, lanes_2367, 0xdd));
}

INLINE Floats from_float16(Words x, int half = 0) {
  const Words low_halves_first = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                                  0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  const __m256i sorted = _mm256_permute4x64_epi64(__m256i(look_up_bytes(x, low_halves_first)), 0xd8);
  return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(sorted, 1) : _mm256_castsi256_si128(sorted));
}

INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
