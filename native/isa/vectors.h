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
//   look_up_halves<N>(table, indices, low, high)
//                                  looks both 16-bit halves of each lane up in a table of N 16-bit entries. The results
//                                  are in the low halves of `low` and `high`. The table has an entry of padding
//   from_float16(words)            converts the float16 value in the low half of each lane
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

// This is look_up_halves for an instruction set that has nothing faster.
INLINE void look_up_halves_one_by_one(const uint16_t* table, Words indices, Words& low, Words& high) {
  uint16_t stored[2 * LANES];
  store(stored, indices);
  asm("" : "+m"(stored));  // Loading each index from memory is cheaper than extracting it from the vector.
  uint16_t __attribute__((vector_size(LANES * 4))) entries{};
#pragma GCC unroll 32
  for (int i = 0; i < 2 * LANES; ++i) entries[i] = table[stored[i]];
  low = Words(entries);
  high = low >> 16;
}
