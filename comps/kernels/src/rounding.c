// Our own rounding of weights to 8 or 4 bits.
#include <stdatomic.h>

#include "packing.h"

#define NUM_REACHES 6

static void pack_bytes(uint32_t *word, size_t stride, const Floats x[GROUP_VECTORS]) {
    uint32_t quads[GROUP / 4];
    for (int i = 0; i < GROUP_VECTORS; i += 4) store_ints(quads + i * LANES / 4, to_nearest_bytes(x + i));
    for (int i = 0; i < GROUP / 4; i++) word[i * stride] = quads[i] ^ WEIGHT_ZERO * 0x01010101u;
}

// The level nearest to each value, or else its index.
INLINE Floats nearest_level(Floats x, int as_index) {
    const uint8_t *levels = LEVELS[ROTATED];
    Floats result = splat(as_index ? 15 : levels[15] - LEVEL_ZERO);
    UNROLLED for (int i = 14; i >= 0; i--) {
        Floats border = splat((levels[i] + levels[i + 1]) / 2.0f - LEVEL_ZERO);
        result = where_less(x, border, splat(as_index ? i : levels[i] - LEVEL_ZERO), result);
    }
    return result;
}

// Tries factors of both signs around the one that puts the largest weight on the last level, and refits each by least
// squares.
static float best_factor(const Floats x[GROUP_VECTORS]) {
    float peak = largest_magnitude(x), best = 0, most_explained = 0;
    if (peak < 1e-3f) return 0;
    for (int trial = 0; trial < 2 * NUM_REACHES; trial++) {
        float reach = (trial % 2 ? -LARGEST_ROTATED_LEVEL : LARGEST_ROTATED_LEVEL) * (0.8f + trial / 2 * 0.08f);
        Floats cross = splat(0), squares = splat(0);
        UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
            Floats level = nearest_level(x[i] * (reach / peak), 0);
            cross = multiply_add(level, x[i], cross);
            squares = multiply_add(level, level, squares);
        }
        float product = total(cross), factor = product / total(squares);
        if (factor * product > most_explained) most_explained = factor * product, best = factor;
    }
    return best;
}

// Its scale is the nearest bfloat16.
static void pack_nibbles(const Matrix *matrix, Place place, int group, const Floats x[GROUP_VECTORS]) {
    Words bits = ((Words)splat(best_factor(x)) + 0x8000) & 0xffff0000;
    float factor = ((Floats)bits)[0];
    Floats indices[GROUP_VECTORS];
    for (int i = 0; i < GROUP_VECTORS; i++) indices[i] = nearest_level(x[i] * (factor ? 1 / factor : 0), 1);
    uint32_t quads[GROUP / 4];
    for (int i = 0; i < GROUP_VECTORS; i += 4)
        store_ints(quads + i * LANES / 4, in_order(to_nearest_bytes(indices + i)));
    put_nibbles(matrix, place, group, quads);
    put_scale(matrix, place.panel, place.slot, group, &(uint16_t){bits[0] >> 16}, 0);
}

// Other threads may be packing other rows of the cell.
static void raise_to(uint16_t *value, uint16_t least) {
    _Atomic uint16_t *shared = (_Atomic uint16_t *)value;
    for (uint16_t seen = *shared; seen < least && !atomic_compare_exchange_weak(shared, &seen, least);) {}
}

static void read_rotated(Floats x[GROUP_VECTORS], const Packing *job, int row, int group) {
    read_group(x, job, row, group);
    if (job->matrix->has_input_scales)
        for (int i = 0; i < GROUP_VECTORS; i++) x[i] /= load(input_scales_at(job->matrix) + group * GROUP + i * LANES);
    rotate(x, x);
}

void matrix_scale_columns(const Matrix *matrix, const float *scales) {
    for (int i = 0; i < num_groups(matrix) * GROUP; i++)
        input_scales_at(matrix)[i] = i < matrix->num_inputs ? 1 / scales[i] : 1;
}

float pack_rounded(const Packing *job, int row, Place place) {
    const Matrix *matrix = job->matrix;
    uint32_t *word = first_word(matrix, place);
    uint16_t *lengths = lengths_at(matrix, place.panel);
    Floats x[GROUP_VECTORS];
    float peak = 1e-30f, poison = 0;
    for (int group = 0; group < num_groups(matrix); group++) {
        read_rotated(x, job, row, group);
        peak = fmaxf(peak, largest_magnitude(x));
        poison += x[0][0] * 0;  // after the rotation it depends on the whole group
    }
    for (int group = 0; group < num_groups(matrix); group++, word += PANEL) {
        read_rotated(x, job, row, group);
        for (int i = 0; i < GROUP_VECTORS; i++) x[i] *= 127 / peak;
        for (int tier = 0; arithmetic_of(matrix) == SHORT_BYTES && tier < NUM_TIERS; tier++)
            raise_to(lengths + group * NUM_TIERS + tier, rounded_length(span_length(x, tier)));
        if (matrix->bits == 8) pack_bytes(word, plane_bytes(matrix) / sizeof *word, x);
        else pack_nibbles(matrix, place, group, x);
    }
    return peak / 127 + poison;
}
