// The primitives on 64-bit ARM.
#pragma once

#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
typedef float32x4_t Floats;
typedef int32x4_t Ints;

#define WEIGHT_ZERO 0  // the instructions take all their bytes as signed
#define ACTIVATION_LIMIT 127
#define KEEP_IN_REGISTER(x) __asm__("" : "+w"(x))
#define SHORT_SUMS 0
#define HAS_BFLOAT16 0

INLINE Ints dot(Ints sums, Ints weights, Ints activations) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)activations;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sums, a, b);
#else
    // Two products fit in 16 bits, since no activation is -128.
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

// The lanes' first halves, and then their second. A tile does this once for an operand that many sums share.
INLINE int16x8_t unzipped(Ints pairs) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (int16x8_t)vqtbl1q_u8((uint8x16_t)pairs, order);
}

INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    int16x8_t x = unzipped(a), y = unzipped(b);
    return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(x), vget_low_s16(y)), x, y);
}

INLINE Ints widen_bytes(const void *from) { return (Ints)vmovl_s8(vld1_s8(from)); }
INLINE Ints join_halves(Ints low, Ints high) { return vsliq_n_s32(low, high, 16); }
INLINE Ints in_order(Ints x) { return x; }
INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Ints splat_int(int32_t x) { return vdupq_n_s32(x); }
INLINE Floats load(const float *from) { return vld1q_f32(from); }
INLINE Ints load_ints(const void *from) { return (Ints)vld1q_u8(from); }
INLINE Ints repeat_table(const void *table) { return load_ints(table); }
INLINE Floats load_halves(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u16(from)); }
INLINE void store(float *to, Floats x) { vst1q_f32(to, x); }
INLINE void store_ints(void *to, Ints x) { vst1q_u8(to, (uint8x16_t)x); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats magnitude(Floats x) { return vabsq_f32(x); }
INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
INLINE Ints to_nearest_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE float largest(Floats x) { return vmaxvq_f32(x); }
INLINE float total(Floats x) { return vaddvq_f32(x); }
INLINE int32_t total_of_ints(Ints x) { return vaddvq_s32(x); }
INLINE Floats swap_lanes(Floats x, int distance) { return distance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2); }
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }
INLINE void relax(void) { __asm__ volatile("isb"); }  // on most cores `yield` takes no time at all

INLINE Floats times_power_of_two(Floats x, Floats exponent) {
    return x * (Floats)vshlq_n_s32(to_nearest_ints(exponent + 127.0f), 23);
}

INLINE Floats where_less(Floats a, Floats b, Floats then, Floats otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

INLINE Ints to_nearest_bytes(const Floats x[4]) {
    int16x8_t low = vqmovn_high_s32(vqmovn_s32(to_nearest_ints(x[0])), to_nearest_ints(x[1]));
    int16x8_t high = vqmovn_high_s32(vqmovn_s32(to_nearest_ints(x[2])), to_nearest_ints(x[3]));
    return (Ints)vqmovn_high_s16(vqmovn_s16(low), high);
}

INLINE Ints look_up_nibbles(Ints table, Ints bytes, int high) {
    uint8x16_t pairs = (uint8x16_t)bytes;
    return (Ints)vqtbl1q_u8((uint8x16_t)table, high ? vshrq_n_u8(pairs, 4) : vandq_u8(pairs, vdupq_n_u8(15)));
}
