// Comes before every source file, so that AVX-512 code runs on AVX2 through SIMDe. EMULATED_* name the extensions.
#define _GNU_SOURCE
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _GNU_SOURCE

#undef _mm512_madd_epi16  // Debian 12's alias has the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define __AVX512F__ 1
#define __AVX512BW__ 1
#ifdef EMULATED_avx512vnni
#define __AVX512VNNI__ 1
#endif
#ifdef EMULATED_avx512bf16
#define __AVX512BF16__ 1
#endif

#define INLINE static inline  // inlined and unrolled, it would take minutes to compile
#define UNROLLED
#define ACCUMULATE(instruction, intrinsic, sums, a, b) sums = simde_mm512_##intrinsic(sums, a, b)
#define KEEP_IN_REGISTER(x)
#define __m512bh simde__m512bh

// The rest is what Debian 12's SIMDe lacks, from two halves.
typedef union {
    __m512 floats;
    __m512i ints;
    __m256i int_halves[2];
    __m256 float_halves[2];
    __m128 float_quarters[4];
} Parts;

#define FLOAT_HALF(x, i) (Parts){.floats = (x)}.float_halves[i]
#define INT_HALF(x, i) (Parts){.ints = (x)}.int_halves[i]
#define QUARTER(x, i) (Parts){.floats = (x)}.float_quarters[(i) & 3]
#define FLOATS(low, high) (Parts){.float_halves = {low, high}}.floats
#define INTS(low, high) (Parts){.int_halves = {low, high}}.ints
#define REDUCE(type, x, step)                          \
    ({                                                 \
        type lanes __attribute__((vector_size(64)));   \
        lanes = (__typeof__(lanes))(x);                \
        for (int half = 8; half; half /= 2)            \
            for (int i = 0; i < half; i++) {           \
                type a = lanes[i], b = lanes[i + half]; \
                lanes[i] = step;                       \
            }                                          \
        lanes[0];                                      \
    })

#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_permute_ps
#undef _mm512_shuffle_f32x4
#undef _mm512_reduce_add_epi32
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#define _mm512_cvtepi32_ps(x) FLOATS(_mm256_cvtepi32_ps(INT_HALF(x, 0)), _mm256_cvtepi32_ps(INT_HALF(x, 1)))
#define _mm512_cvtps_epi32(x) INTS(_mm256_cvtps_epi32(FLOAT_HALF(x, 0)), _mm256_cvtps_epi32(FLOAT_HALF(x, 1)))
#define _mm512_cvtph_ps(x) \
    FLOATS(_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))
#define _mm512_permute_ps(x, order) \
    FLOATS(_mm256_permute_ps(FLOAT_HALF(x, 0), order), _mm256_permute_ps(FLOAT_HALF(x, 1), order))
#define _mm512_shuffle_f32x4(a, b, o) \
    (Parts){.float_quarters = {QUARTER(a, o), QUARTER(a, (o) >> 2), QUARTER(b, (o) >> 4), QUARTER(b, (o) >> 6)}}.floats
#define _mm512_reduce_add_epi32(x) REDUCE(int32_t, x, a + b)
#define _mm512_reduce_add_ps(x) REDUCE(float, x, a + b)
#define _mm512_reduce_max_ps(x) REDUCE(float, x, a > b ? a : b)
