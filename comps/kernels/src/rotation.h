// Weights and activations are both rotated, 64 columns at a time, before they are rounded. That leaves their products
// as they were, and spreads an outlier over its group, where it would have set a coarse scale for all the others.
#pragma once

#include "pool.h"
#include "simd.h"

#define GROUP_VECTORS (GROUP / LANES)

// Signs in no order, so that a constant group is spread too, then a Hadamard transform. Lengths are kept.
INLINE void rotate(Floats to[GROUP_VECTORS], const Floats from[GROUP_VECTORS]) {
    static const float signs[GROUP] = {
        1,  -1, -1, 1,  -1, 1,  1,  1,  -1, -1, -1, 1,  1,  -1, 1,  -1, 1,  1,  -1, 1,  1,  1,
        1,  -1, -1, 1,  -1, -1, -1, -1, 1,  1,  -1, 1,  -1, -1, 1,  1,  -1, 1,  1,  1,  -1, -1,
        -1, 1,  -1, 1,  1,  -1, -1, -1, -1, -1, 1,  -1, 1,  1,  1,  -1, 1,  -1, -1, 1,
    };
    static const float butterflies[4][16] = {
        {1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
        {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
        {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
        {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1},
    };
    Floats x[GROUP_VECTORS];
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
        x[i] = from[i] * (load(signs + i * LANES) * 0.125f);
        UNROLLED for (int level = 0; 1 << level < LANES; level++)
            x[i] = multiply_add(x[i], load(butterflies[level]), swap_lanes(x[i], 1 << level));
    }
    UNROLLED for (int distance = 1; distance < GROUP_VECTORS; distance *= 2) {
        UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
            if (i & distance) continue;
            Floats low = x[i], high = x[i + distance];
            x[i] = low + high;
            x[i + distance] = low - high;
        }
    }
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) to[i] = x[i];
}

// The group that starts at `from`, where a row has `count` values left.
INLINE void load_group(Floats to[GROUP_VECTORS], const float *from, int count) {
    if (count >= GROUP) {
        UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) to[i] = load(from + i * LANES);
    } else {
        UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) to[i] = load_some(from + i * LANES, count - i * LANES);
    }
}

INLINE float largest_magnitude(const Floats x[GROUP_VECTORS]) {
    Floats peak = magnitude(x[0]);
    UNROLLED for (int i = 1; i < GROUP_VECTORS; i++) peak = maximum(peak, magnitude(x[i]));
    return largest(peak);
}
