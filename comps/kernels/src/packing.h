// What the three kinds of packing share: of floats, by our own rounding, and of a checkpoint's codes.
#pragma once

#include <math.h>

#include "scales.h"

typedef struct {
    const Matrix *matrix;
    int first, count;
    const void *weights;  // or else:
    const Quantised *quantised;
    Format format;
    const float *biases, *scales;
} Packing;

// A row's place in its matrix.
typedef struct {
    int panel, slot;
} Place;

INLINE uint32_t *first_word(const Matrix *matrix, Place place) {
    return (uint32_t *)cells_at(matrix, place.panel) + place.slot;
}

// Bytes of 0 to 15, in the order of their columns.
INLINE void put_nibbles(const Matrix *matrix, Place place, int group, const uint32_t quads[GROUP / 4]) {
    uint32_t *word = first_word(matrix, place) + group * PANEL;
    size_t stride = plane_bytes(matrix) / sizeof *word;
    for (int i = 0; i < GROUP / 8; i++) word[i * stride] = quads[2 * i] | quads[2 * i + 1] << 4;
}

// How large a group is, to `gain_for`.
INLINE float extent_of(const Floats x[GROUP_VECTORS]) {
    return fmaxf(length_of(x), largest_magnitude(x) * (WEIGHTS_LENGTH / 32768));
}

// The power of two that fills int16 with a row whose largest group has this extent.
INLINE float gain_for(float extent) {
    int exponent;
    frexpf(extent, &exponent);
    return ldexpf(WEIGHTS_LENGTH, -exponent);
}

void read_group(Floats x[GROUP_VECTORS], const Packing *job, int row, int group);

// Each packs one of the job's rows, and returns its scale. Where integers would hide a weight that is not finite, that
// is NaN.
float pack_rounded(const Packing *job, int row, Place place);
float pack_codes(const Packing *job, int row, Place place);
