// INT8 dot products for x86 CPUs without VNNI. kernels/acc16.h explains when they are exact.
//
// The header that includes this one has defined these primitives:
//   broadcast_word(from)       repeats four bytes in every lane
//   multiply_bytes(a, b)       multiplies unsigned by signed bytes, and adds each pair into 16 bits, with saturation
//   multiply_signed_bytes(a, b)  does the same for signed bytes, of which only a's may be -128
//   multiply_shorts(a, b)      multiplies signed 16-bit values, and adds each pair into 32 bits
//   add_byte_squares(sum, x)   adds the squares of each pair of signed bytes to an unsigned 16-bit sum, with saturation
//   any_short_above(x, bound)  returns whether any unsigned 16-bit value exceeds the bound
//
// The steps below are assembly. A tile uses every register, and a compiler would reorder its additions and spill.

// Multiplies two vectors of unsigned weights by the four activations at `x`. Adds each pair of products to a 16-bit
// sum, which wraps.
INLINE void add_byte_products(Ints (&sums)[2], const Ints (&weights)[2], const char* x) {
  Ints word, products;
  asm("vbroadcastss %[x], %[word]\n\t"
      "vpmaddubsw %[word], %[weights0], %[products]\n\t"
      "vpmaddubsw %[word], %[weights1], %[word]\n\t"
      "vpaddw %[products], %[sums0], %[sums0]\n\t"
      "vpaddw %[word], %[sums1], %[sums1]"
      : [sums0] "+v"(sums[0]), [sums1] "+v"(sums[1]), [word] "=&v"(word), [products] "=&v"(products)
      : [weights0] "v"(weights[0]), [weights1] "v"(weights[1]), [x] "m"(*reinterpret_cast<const char (*)[4]>(x)));
}

// Does the same, but the sums start from the two 16-bit values at `start`.
INLINE void start_byte_products(Ints (&sums)[2], const char* start, const Ints (&weights)[2], const char* x) {
  Ints first;
  asm("vbroadcastss %[x], %[sums1]\n\t"
      "vbroadcastss %[start], %[first]\n\t"
      "vpmaddubsw %[sums1], %[weights0], %[sums0]\n\t"
      "vpmaddubsw %[sums1], %[weights1], %[sums1]\n\t"
      "vpaddw %[first], %[sums0], %[sums0]\n\t"
      "vpaddw %[first], %[sums1], %[sums1]"
      : [sums0] "=&v"(sums[0]), [sums1] "=&v"(sums[1]), [first] "=&v"(first)
      : [weights0] "v"(weights[0]), [weights1] "v"(weights[1]), [x] "m"(*reinterpret_cast<const char (*)[4]>(x)),
        [start] "m"(*reinterpret_cast<const char (*)[4]>(start)));
}

INLINE Ints add_shorts(Ints sums, Ints shorts) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(shorts));
  return sums;
}

// Returns 1 in every 16-bit lane. It is loaded anew each time, so that it takes no register between its uses.
INLINE Ints load_ones() {
  static constexpr int32_t ONES = 0x00010001;
  Ints ones;
  asm volatile("vbroadcastss %1, %0" : "=v"(ones) : "m"(ONES));
  return ones;
}

// Multiplies signed 16-bit values by factors, and adds each pair of products to a 32-bit sum.
INLINE void add_widened(Ints& sums, Ints shorts, Ints factors = Ints{} + 0x00010001) {
  asm("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "+v"(shorts) : "v"(factors));
}

// Adds the four products in each lane to its 32-bit sum.
INLINE Ints add_byte_dots(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  add_widened(sums, multiply_bytes(unsigned_bytes, signed_bytes));
  return sums;
}

// Here the weights are unsigned.
INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) { return add_byte_dots(sum, weights, broadcast_word(x)); }
