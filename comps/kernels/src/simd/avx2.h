// What AVX2 does otherwise than AVX-512.
#pragma once

#define LANES 8
#define REGISTERS 16
#define OP(name) _mm256_##name
typedef __m256 Floats;
typedef __m256i Ints;

INLINE Ints load_ints(const void *from) { return _mm256_loadu_si256(from); }
INLINE Ints repeat_table(const void *table) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(table)); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Ints widen_bytes(const void *from) { return _mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Ints join_halves(Ints low, Ints high) { return _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa); }
INLINE Ints in_order(Ints x) { return _mm256_permutevar8x32_epi32(x, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)); }
INLINE void store_ints(void *to, Ints x) { _mm256_storeu_si256(to, x); }

INLINE Floats swap_lanes(Floats x, int distance) {
    if (distance == 1) return _mm256_permute_ps(x, 0xb1);
    return distance == 2 ? _mm256_permute_ps(x, 0x4e) : _mm256_permute2f128_ps(x, x, 1);
}

INLINE float largest(Floats x) {
    UNROLLED for (int distance = 4; distance; distance /= 2) x = _mm256_max_ps(x, swap_lanes(x, distance));
    return x[0];
}

INLINE float total(Floats x) {
    UNROLLED for (int distance = 4; distance; distance /= 2) x += swap_lanes(x, distance);
    return x[0];
}

INLINE int32_t total_of_ints(Ints x) {
    UNROLLED for (int distance = 4; distance; distance /= 2)
        x = _mm256_add_epi32(x, (Ints)swap_lanes((Floats)x, distance));
    return _mm256_cvtsi256_si32(x);
}

INLINE Floats times_power_of_two(Floats x, Floats exponent) {
    return x * (Floats)_mm256_slli_epi32(_mm256_cvtps_epi32(exponent + 127.0f), 23);
}

INLINE Floats where_less(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
