// Vector primitives for any little-endian CPU. The compiler maps these 128-bit vectors to the instructions it has.

constexpr int LANES = 4;
constexpr int TILE_ROWS = 2;
constexpr int TILE_STRIPS = 1;
constexpr int DELTA_STRIPS = 1;  // The delta rule updates this many strips of a recurrent state together.

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

constexpr Int8Form INT8_FORM = SIGNED;

// Multiplies in 16 bits, which every vector unit can do. Both operands are within ±127, so a pair of products fits.
INLINE Ints dot_int8(Ints sum, Ints weights, const char* activations) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const auto even = [](Ints bytes) { return Shorts(Words(bytes) << 8) >> 8; };
  const auto odd = [](Ints bytes) { return Shorts(bytes) >> 8; };
  const Ints x = Ints{} + load<int32_t>(activations);
  const Ints pairs = Ints(even(weights) * even(x) + odd(weights) * odd(x));
  return sum + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

using Halves = uint16_t __attribute__((vector_size(8)));
using Bytes = int8_t __attribute__((vector_size(4)));

INLINE Words load_halves(const void* from) { return __builtin_convertvector(load<Halves>(from), Words); }
INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
INLINE void store_halves(void* to, Words values) { store(to, __builtin_convertvector(values, Halves)); }
INLINE void store_bytes(void* to, Ints values) { store(to, __builtin_convertvector(values, Bytes)); }

INLINE uint64_t mask_of_lanes_above(Floats x, Floats bound) {
  const Ints bits = (x > bound) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

INLINE Ints dot_codes(Ints sum, Ints codes, const char* x) { return dot_int8(sum, codes, x); }
INLINE Words load_quads(const void* from, int64_t) { return load<Words>(from); }

// Inlining this into every decoder would only make them slow to compile.
__attribute__((noinline)) Words look_up_bytes(Words table, Words indices) {
  Octets bytes{};
  for (int i = 0; i < 16; ++i) bytes[i] = Octets(table)[Octets(indices)[i]];
  return Words(bytes);
}

// Float16's exponent has a bias of 15, where float32's has one of 127. Below 2^-14 it is subnormal, in steps of 2^-24.
INLINE Floats from_float16(Words x, int half = 0) {
  x >>= 16 * half;
  const Ints size = Ints(x & 0x7fff);
  const Ints normal = (size << 13) + (size < 0x7c00 ? Ints{} + ((127 - 15) << 23) : Ints{} + ((255 - 31) << 23));
  const Floats magnitude = size < 0x400 ? __builtin_convertvector(size, Floats) * 0x1p-24f : Floats(normal);
  return Floats(Words(magnitude) | (x & 0x8000) << 16);
}

INLINE Floats load_float16(const void* from) { return from_float16(load_halves(from)); }
