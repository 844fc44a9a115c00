// Vector primitives for Arm NEON with the dot product extension.

constexpr int LANES = 4;
// A tile's 24 accumulators, the 4 vectors of a strip and the broadcast activation fit in the 32 registers.
constexpr int TILE_ROWS = 6;
constexpr int TILE_STRIPS = 1;
constexpr int DELTA_STRIPS = 1;  // The delta rule updates this many strips of a recurrent state together.

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_I8MM
#endif

constexpr Int8Form INT8_FORM = SIGNED;

INLINE Ints dot_int8(Ints sum, Ints weights, const char* x) {
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(vdupq_n_s32(load<int32_t>(x)))));
}

INLINE Words load_halves(const void* from) { return Words(vmovl_u16(load<uint16x4_t>(from))); }
INLINE void store_halves(void* to, Words values) { store(to, vmovn_u32(uint32x4_t(values))); }

INLINE Ints load_bytes(const void* from) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(load<int32_t>(from)))))));
}

INLINE void store_bytes(void* to, Ints values) {
  const int16x4_t halves = vmovn_s32(int32x4_t(values));
  store(to, vget_lane_s32(int32x2_t(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

INLINE uint64_t mask_of_lanes_above(Floats x, Floats bound) {
  return vaddvq_s32(int32x4_t((x > bound) & Ints{1, 2, 4, 8}));
}

INLINE Ints dot_codes(Ints sum, Ints codes, const char* x) { return dot_int8(sum, codes, x); }
INLINE Words load_quads(const void* from, int64_t) { return load<Words>(from); }

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

INLINE Floats from_float16(Words x, int half = 0) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(x >> 16 * half)))));
}

INLINE Floats load_float16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
