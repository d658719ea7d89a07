// The vectors of the instruction set that this build is for. Only the files in simd/ name an instruction.
//
// `Floats` and `Ints` have LANES lanes of 32 bits, which is 4, 8 or 16, and the CPU has REGISTERS of them. C's
// arithmetic works on Floats. On Ints only &, | and ^ do.
//
// `dot` adds to each lane four products of bytes. A byte of `weights` is WEIGHT_ZERO plus a signed value, and is
// multiplied as it stands. Those of `activations` are signed, and stay within ACTIVATION_LIMIT.
// `dot_pairs` adds to each lane two products of signed 16-bit integers, and may wrap.
// `widen_bytes` loads bytes as such.
// With SHORT_SUMS, `dot_short` is a quicker `dot`: each half of a lane sums two products in 16 bits, and may wrap.
// `add_halves` ends such a sum. With HAS_BFLOAT16, `dot_bfloat16` is `dot_pairs` for that format.
// `join_halves` makes each lane of the low 16 bits of two.
// `in_order` undoes the shuffle of `to_nearest_bytes`.
// `swap_lanes` gives lane i the lane i ^ distance.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef INLINE  // an emulator does without both
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#ifdef __aarch64__
#include "simd/neon.h"
#else
#include "simd/x86.h"
#endif

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));  // for shifts
typedef uint16_t HalfWords __attribute__((vector_size(4 * LANES)));

// Each lane's low 16 bits.
INLINE void store_shorts(void *to, Ints x) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2)));
    *(Shorts *)to = __builtin_convertvector((Words)x, Shorts);
}

// The even and the odd ones of 2 * LANES numbers in e4m3, divided by FLOAT8_UNIT. Their bits only move into a float's
// fields, so subnormal numbers stay so.
#define FLOAT8_UNIT 0x1p120f
INLINE void load_float8(Floats to[2], const void *from) {
    Words pairs = (Words)widen_bytes(from);
    to[0] = (Floats)(pairs << 20 & 0x87f00000), to[1] = (Floats)(pairs << 4 & 0x87f00000);
}

// To the nearest cache, where `prefetch` stops at the second.
INLINE void prefetch_near(const void *address) { __builtin_prefetch(address); }

INLINE Floats lane_numbers(void) {
    static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

// These two touch only the first `count` values. The other lanes are read as zeros.
INLINE Floats load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    Floats x = splat(0);
    for (int i = 0; i < count; i++) x[i] = from[i];
    return x;
}

INLINE void store_some(float *to, Floats x, int count) {
    if (count >= LANES) store(to, x);
    else for (int i = 0; i < count; i++) to[i] = x[i];
}

// Within 3e-6 of e^x. Far below zero it is exactly 0, which keeps slow subnormal numbers out of later products.
INLINE Floats exponential(Floats x) {
    Floats bounded = minimum(splat(80), maximum(splat(-60), x));
    Floats whole = to_floats(to_nearest_ints(bounded * 1.44269504f));
    Floats rest = multiply_add(whole, splat(-0.693147181f), bounded);
    Floats series = splat(1.0f / 120);
    static const float terms[] = {1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 5; i++) series = multiply_add(series, rest, splat(terms[i]));
    return where_less(x, splat(-60), splat(0), times_power_of_two(series, whole));
}

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

// The size of the next of the fewest, nearly equal parts of at most `limit` that make up `left`.
INLINE int even_part(int left, int limit) { return divide_up(left, divide_up(left, limit)); }
