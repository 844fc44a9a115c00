// The vector types, for an instruction set whose header has defined LANES. Operators on them work lane by lane.
//
// Each instruction set's header also defines these primitives:
//   fma(a, b, c)                   a * b + c
//   dot_int8(sum, weights, x)      adds to each lane the dot product of its four INT8 weights with four activations
//   load_halves, store_halves      convert between 16-bit values in memory and 32-bit lanes
//   load_bytes, store_bytes        convert between signed bytes in memory and 32-bit lanes
//   mask_of_lanes_above(x, bound)  returns a mask whose bit i is set if x[i] > bound[i]
//
// These are for GGUF's types:
//   load_quads(from, stride)       fills each 128 bits with 16 bytes, from addresses that are `stride` apart
//   look_up_bytes(table, indices)  replaces each byte, from 0 to 15, by that byte of the same 128 bits of `table`
//   gather_words(address)          loads each lane's word from address(lane)
//   gather_word_pairs(address, first, second)  does the same for two consecutive words
//   permute_halves<N>(table, indices)  replaces both gathers, with HAS_WORD_PERMUTE. It looks up each 16-bit half of
//                                  a lane in a table of N 16-bit entries
//   from_float16(words, half = 0)  converts the float16 value in the low or the high half of each lane
//   load_float16(from)             loads LANES float16 values
//   dot_codes(sum, codes, x)       is like dot_int8, but the activations are signed, and on x86 the codes are unsigned

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")  // This unrolls a loop of up to eight iterations wholly.
#define NO_UNROLL _Pragma("GCC unroll 1")

using Floats = float __attribute__((vector_size(LANES * 4)));
using Ints = int32_t __attribute__((vector_size(LANES * 4)));
using Words = uint32_t __attribute__((vector_size(LANES * 4)));
using Octets = uint8_t __attribute__((vector_size(LANES * 4)));

// How dot_int8 expects four INT8 activations to be laid out. `prepare_activations` in kernels/linear.h writes them so.
enum Int8Form {
  SIGNED,   // They are four signed bytes.
  SHIFTED,  // They are four unsigned bytes, each with 128 added.
};

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

#if defined(ISA_NEON) || defined(ISA_PORTABLE)
template <class Address>
INLINE Words gather_words(const Address& address, int offset = 0) {
  const auto word = [&](int lane) { return load<uint32_t>(address(lane) + offset); };
  return Words{word(0), word(1), word(2), word(3)};
}

template <class Address>
INLINE void gather_word_pairs(const Address& address, Words& first, Words& second) {
  first = gather_words(address);
  second = gather_words(address, 4);
}
#endif
