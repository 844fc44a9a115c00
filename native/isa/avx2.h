// AVX2 with FMA.

constexpr int LANES = 8;
// 10 accumulators leave 6 of the 16 registers for the operands of dot_int8.
constexpr int TILE_ROWS = 5, TILE_STRIPS = 1;
constexpr int DELTA_STRIPS = 1;  // of a recurrent state, swept together

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// maddubs wants one unsigned operand and saturates at 16 bits. Moving the activations' signs onto the weights keeps
// a pair of products within that. Negating a byte would take a turn on the multipliers, which are the limit, so its
// bits are flipped instead. That gives -w - 1, and what the -1 adds up to is known for each row beforehand.
constexpr Int8Form INT8_FORM = SPLIT;

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  // Some CPUs broadcast a float in the load itself, and an integer only with a vector unit.
  const Ints sizes = Ints(_mm256_set1_ps(load<float>(x))), signs = Ints(_mm256_set1_ps(load<float>(x + 4)));
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(sizes), __m256i(weights ^ signs));
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sum;
}

INLINE Words load_halves(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }

INLINE void store_halves(void* to, Words values) {
  const __m256i v = __m256i(values);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}

INLINE void store_bytes(void* to, Ints values) {
  const __m256i v = __m256i(values);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}

INLINE uint64_t lanes_above(Floats x, Floats bound) { return _mm256_movemask_ps(Floats(x > bound)); }
