// The scales and zero points of a panel: how they are held, and how a tile gets them.
#pragma once

#include <string.h>

#include "matrix.h"

#define SCALES_AHEAD 512

// Of one run, for each half of the panel.
typedef struct {
    Floats scales[2];  // in FLOAT8 divided by FLOAT8_UNIT
    Ints zeros[2];     // as pairs of int16
} Scaling;

// Where the rows of the panel's halves take turns, a word has one of each.
INLINE int in_turns(int slot) { return slot % LANES * 2 + slot / LANES; }

// `index` counts the row's scales. A zero point is held as its distance from the middle code.
INLINE void put_scale(const Matrix *matrix, int panel, int slot, int index, const void *scale, int8_t zero) {
    uint8_t *to = scales_at(matrix, panel) + index * scale_bytes(matrix);
    int size = format_bytes(matrix->format);
    memcpy(to + (matrix->format == BFLOAT16 ? in_turns(slot) : slot) * size, scale, size);
    if (matrix->has_zeros) to[PANEL * size + in_turns(slot)] = zero;
}

INLINE void load_scales(Floats to[2], const uint8_t *from, Format format) {
    if (format == FLOAT16) {
        to[0] = load_halves(from), to[1] = load_halves(from + 2 * LANES);
    } else if (format == BFLOAT16) {
        Words pairs = (Words)load_ints(from);
        to[0] = (Floats)(pairs << 16), to[1] = (Floats)(pairs & 0xffff0000);
    } else if (format == FLOAT8) {
        load_float8(to, from);
    } else {
        to[0] = load((const float *)from), to[1] = load((const float *)from + LANES);
    }
}

// For the runs of `count` cells from `group` on. `scales` is the panel's `scales_at`.
static inline void unpack_scales(Scaling *to, const Matrix *matrix, const uint8_t *scales, int group, int count) {
    const int width = matrix->scale_width, run = run_width(matrix), stride = scale_bytes(matrix);
    const int first_zero = matrix->has_zeros ? stride - PANEL : 0;
    const Format format = matrix->format;
    // With nibbles the pair multiplies a Run's `sums`, of which a short sum has already taken the first one's share.
    const HalfWords base = (HalfWords)splat_int(matrix->bits == 4 ? LEVEL_ZERO << 16 | !SHORT_SUMS * LEVEL_ZERO : 0);
    const uint8_t *from = scales + group * GROUP / width * stride;
    for (int left = count * GROUP, done = group * GROUP % width; left; from += stride, done = 0) {
        Scaling scaling = {.zeros = {(Ints)base, (Ints)base}};
        UNROLLED for (int line = 0; line < 3 * PANEL; line += CACHE_LINE) prefetch_near(from + SCALES_AHEAD + line);
        load_scales(scaling.scales, from, format);
        if (first_zero) {
            Words zeros = (Words)widen_bytes(from + first_zero);
            scaling.zeros[0] = (Ints)(base + (HalfWords)join_halves((Ints)zeros, (Ints)zeros));
            scaling.zeros[1] = (Ints)(base + (HalfWords)join_halves((Ints)(zeros >> 16), (Ints)(zeros >> 16)));
        }
        for (; left && done < width; left -= run, done += run, to++)
            UNROLLED for (int i = 0; i < 2; i++) to->scales[i] = scaling.scales[i], to->zeros[i] = scaling.zeros[i];
    }
}
