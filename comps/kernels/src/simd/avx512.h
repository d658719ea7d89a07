// What AVX-512 does otherwise than AVX2.
#pragma once

#define LANES 16
#define REGISTERS 32
#define OP(name) _mm512_##name
typedef __m512 Floats;
typedef __m512i Ints;

INLINE Ints load_ints(const void *from) { return _mm512_loadu_si512(from); }
INLINE Ints repeat_table(const void *table) { return _mm512_broadcast_i32x4(_mm_loadu_si128(table)); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Ints widen_bytes(const void *from) { return _mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE Ints join_halves(Ints low, Ints high) { return (low & _mm512_set1_epi32(0xffff)) | _mm512_slli_epi32(high, 16); }
INLINE void store_ints(void *to, Ints x) { _mm512_storeu_si512(to, x); }
INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float total(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE int32_t total_of_ints(Ints x) { return _mm512_reduce_add_epi32(x); }
INLINE Floats times_power_of_two(Floats x, Floats exponent) { return _mm512_scalef_ps(x, exponent); }

INLINE Ints in_order(Ints x) {
    return _mm512_permutexvar_epi32(_mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0), x);
}

INLINE Floats where_less(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

INLINE Floats swap_lanes(Floats x, int distance) {
    if (distance == 1) return _mm512_permute_ps(x, 0xb1);
    if (distance == 2) return _mm512_permute_ps(x, 0x4e);
    return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xb1) : _mm512_shuffle_f32x4(x, x, 0x4e);
}
