// The vector types of an instruction set that has set LANES. Operators on them work lane by lane.

#define INLINE inline __attribute__((always_inline))

using Floats = float __attribute__((vector_size(LANES * 4)));
using Ints = int32_t __attribute__((vector_size(LANES * 4)));
using Words = uint32_t __attribute__((vector_size(LANES * 4)));

// The form in which dot_int8 wants four activations. `prepare` in kernels/linear.h writes it.
enum Int8Form {
  SIGNED,   // one word
  SHIFTED,  // one word, with 128 added to each byte
  SPLIT,    // a word of magnitudes, and then one whose bytes are -1 for the negative ones and 0 for the others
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
