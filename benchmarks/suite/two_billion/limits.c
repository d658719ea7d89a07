// Loops that do nothing but read memory, or multiply in registers. They use the kernels' primitives.
#include "simd.h"

#define LINE 64
#define NUM_SUMS (REGISTERS * 3 / 4)

// Reads `num_streams` stretches side by side, and fetches each `ahead` bytes early unless that is 0.
float read_streams(const uint8_t *from, size_t stream_bytes, size_t num_streams, size_t ahead) {
    Ints seen = splat_int(0);
    for (const uint8_t *end = from + stream_bytes; from < end; from += LINE) {
        for (const uint8_t *line = from; line < from + num_streams * stream_bytes; line += stream_bytes) {
            if (ahead) prefetch_near(line + ahead);
            UNROLLED for (size_t i = 0; i < LINE; i += sizeof seen) seen ^= load_ints(line + i);
        }
    }
    return total_of_ints(seen);
}

// The quickest instructions that the CPU has for the width, whether or not their sums could overflow.
INLINE Ints add_products(Ints sums, Ints a, int bits) {
#if SHORT_SUMS
    if (bits == 8) return dot_short(sums, a, a);
#endif
    return bits == 8 ? dot(sums, a, a) : dot_pairs(sums, a, a);
}

INLINE size_t repeat(size_t num_turns, int bits) {
    Ints sums[NUM_SUMS] = {0}, a = splat_int(1);
    for (size_t turn = 0; turn < num_turns; turn++) {
        _Pragma("GCC unroll 24") for (int i = 0; i < NUM_SUMS; i++) {
            KEEP_IN_REGISTER(a);
            sums[i] = add_products(sums[i], a, bits);
        }
    }
    _Pragma("GCC unroll 24") for (int i = 0; i < NUM_SUMS; i++) a ^= sums[i];
    volatile int32_t result = total_of_ints(a);
    return num_turns * NUM_SUMS * LANES * 32 / bits;
}

// Gives the number of products.
size_t multiply(size_t num_turns, size_t bits) { return bits == 8 ? repeat(num_turns, 8) : repeat(num_turns, 16); }
