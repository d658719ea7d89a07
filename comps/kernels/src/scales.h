// The scales and zero points of a panel: how they are held, as couples, and how a tile gets them.
#pragma once

#include <string.h>

#include "matrix.h"

#define SCALES_AHEAD 512

// Of one run, for each half of the panel.
typedef struct {
    Floats scales[2];
    Ints zeros[2];  // as pairs of int16
} Scaling;

// `index` counts the row's scales. A zero point is held as its distance from the middle code.
INLINE void put_scale(const Matrix *matrix, int panel, int slot, int index, const void *scale, int8_t zero) {
    uint8_t *to = scales_at(matrix, panel) + index * scale_bytes(matrix);
    int size = format_bytes(matrix->format);
    memcpy(to + place_in_couple(slot, matrix->format) * size, scale, size);
    if (matrix->has_zeros) to[PANEL * size + in_turns(slot)] = zero;
}

INLINE void load_scaling(Scaling *to, const uint8_t *from, Format format, int has_zeros, HalfWords base) {
    load_couple(to->scales, from, format);
    to->zeros[0] = to->zeros[1] = (Ints)base;
    if (!has_zeros) return;
    Words zeros = (Words)widen_bytes(from + PANEL * format_bytes(format));
    UNROLLED for (int half = 0; half < 2; half++, zeros >>= 16)
        to->zeros[half] = (Ints)(base + (HalfWords)join_halves((Ints)zeros, (Ints)zeros));
}

INLINE void unpack_as(Scaling *to, const Matrix *matrix, const uint8_t *scales, int group, int count, Format format) {
    const int width = matrix->scale_width, run = run_width(matrix), has_zeros = matrix->has_zeros;
    const int stride = scale_bytes(matrix);
    // With nibbles the pair multiplies a Run's `sums`, of which a short sum has already taken the first one's share.
    const int zero = matrix->bits == 4 ? level_zero(matrix->code) : 0;
    const HalfWords base = (HalfWords)splat_int(zero << 16 | (SHORT_SUMS ? 0 : zero));
    const uint8_t *from = scales + group * GROUP / width * stride;
    for (int left = count * GROUP, done = group * GROUP % width; left; left -= run, to++) {
        UNROLLED for (int line = 0; line < PANEL * (format_bytes(format) + 1); line += CACHE_LINE)
            prefetch_near(from + SCALES_AHEAD + line);
        load_scaling(to, from, format, has_zeros, base);
        if ((done += run) == width) from += stride, done = 0;
    }
}

// For the runs of `count` cells from `group` on. `scales` is the panel's `scales_at`.
static inline void unpack_scales(Scaling *to, const Matrix *matrix, const uint8_t *scales, int group, int count) {
    if (matrix->format == FLOAT16) unpack_as(to, matrix, scales, group, count, FLOAT16);
    else if (matrix->format == BFLOAT16) unpack_as(to, matrix, scales, group, count, BFLOAT16);
    else if (matrix->format == FLOAT8) unpack_as(to, matrix, scales, group, count, FLOAT8);
    else unpack_as(to, matrix, scales, group, count, FLOAT32);
}
