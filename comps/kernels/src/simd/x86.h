// The primitives on x86-64.
#pragma once

#include <immintrin.h>

#ifdef __AVX512BW__
#include "avx512.h"
#else
#include "avx2.h"
#endif

#ifndef ACCUMULATE  // an emulator brings its own of these two
// Around the intrinsic, GCC copies every accumulator to another register and back.
#define ACCUMULATE(instruction, intrinsic, sums, a, b) __asm__(instruction " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#endif

#define WEIGHT_ZERO 128  // the instructions take their first bytes as unsigned

#ifdef __AVX512VNNI__

#define SHORT_SUMS 0
#define ACTIVATION_LIMIT 127
INLINE Ints dot(Ints sums, Ints weights, Ints activations) {
    ACCUMULATE("vpdpbusd", dpbusd_epi32, sums, weights, activations);
    return sums;
}

#else

#define SHORT_SUMS 1
#define ACTIVATION_LIMIT 64  // two products must fit in 16 bits
INLINE Ints add_halves(Ints x) { return OP(madd_epi16)(x, OP(set1_epi16)(1)); }

INLINE Ints dot(Ints sums, Ints weights, Ints activations) {
    sums = OP(add_epi32)(sums, add_halves(OP(maddubs_epi16)(weights, activations)));
    KEEP_IN_REGISTER(sums);  // else the compiler gathers a whole group's products first, on the stack
    return sums;
}

INLINE Ints dot_short(Ints sums, Ints weights, Ints activations) {
    sums = OP(add_epi16)(sums, OP(maddubs_epi16)(weights, activations));
    KEEP_IN_REGISTER(sums);
    return sums;
}

#endif

#ifdef __AVX512BF16__
#define HAS_BFLOAT16 1
INLINE Floats dot_bfloat16(Floats sums, Ints a, Ints b) {
    ACCUMULATE("vdpbf16ps", dpbf16_ps, sums, (__m512bh)a, (__m512bh)b);
    return sums;
}
#else
#define HAS_BFLOAT16 0
#endif

INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
#ifdef __AVX512VNNI__
    ACCUMULATE("vpdpwssd", dpwssd_epi32, sums, a, b);
#else
    sums = OP(add_epi32)(sums, OP(madd_epi16)(a, b));
    KEEP_IN_REGISTER(sums);
#endif
    return sums;
}

INLINE Floats splat(float x) { return OP(set1_ps)(x); }
INLINE Ints splat_int(int32_t x) { return OP(set1_epi32)(x); }
INLINE Floats load(const float *from) { return OP(loadu_ps)(from); }
INLINE void store(float *to, Floats x) { OP(storeu_ps)(to, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return OP(fmadd_ps)(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return OP(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return OP(min_ps)(a, b); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & splat_int(INT32_MAX)); }
INLINE Floats to_floats(Ints x) { return OP(cvtepi32_ps)(x); }
INLINE Ints to_nearest_ints(Floats x) { return OP(cvtps_epi32)(x); }
INLINE void prefetch(const void *address) { _mm_prefetch(address, _MM_HINT_T1); }
INLINE void relax(void) { _mm_pause(); }

// The nearest signed bytes, in a shuffled order that is always the same.
INLINE Ints to_nearest_bytes(const Floats x[4]) {
    return OP(packs_epi16)(OP(packs_epi32)(to_nearest_ints(x[0]), to_nearest_ints(x[1])),
                           OP(packs_epi32)(to_nearest_ints(x[2]), to_nearest_ints(x[3])));
}

// Each byte's low or high four bits choose an entry of the table.
INLINE Ints look_up_nibbles(Ints table, Ints bytes, int high) {
    return OP(shuffle_epi8)(table, (high ? OP(srli_epi16)(bytes, 4) : bytes) & splat_int(0x0f0f0f0f));
}
