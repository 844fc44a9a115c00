// Vector primitives for x86 CPUs with AVX2 and FMA.

constexpr int LANES = 8;
// A tile has 10 accumulators, which leaves 6 of the 16 registers for the operands of dot_int8.
constexpr int TILE_ROWS = 5;
constexpr int TILE_STRIPS = 1;
constexpr int DELTA_STRIPS = 1;  // The delta rule updates this many strips of a recurrent state together.

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// maddubs needs one unsigned operand and saturates at 16 bits. Moving the activations' signs onto the weights keeps a
// pair of products within that range. Negating a byte would use the multiplier ports, which are the bottleneck, so its
// bits are flipped instead. That gives -w - 1 in place of -w. The sum of the -1 terms is known for each row beforehand,
// and `multiply` in kernels/linear.h adds it back.
constexpr Int8Form INT8_FORM = SPLIT_SIGNS;

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  // Some CPUs broadcast a float as part of the load, but need a vector unit to broadcast an integer.
  const Ints magnitudes = Ints(_mm256_set1_ps(load<float>(x)));
  const Ints signs = Ints(_mm256_set1_ps(load<float>(x + 4)));
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(magnitudes), __m256i(weights ^ signs));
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

INLINE uint64_t mask_of_lanes_above(Floats x, Floats bound) { return _mm256_movemask_ps(Floats(x > bound)); }
