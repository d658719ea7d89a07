// Lays weights out as matrix.h describes, and below 16 bits rounds them.
#include "matrix.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#define ROWS_PER_TASK PANEL

typedef struct {
    const Matrix *matrix;
    int first, count;
    const void *weights;
    Format format;
    const float *biases, *scales;
} Packing;

static void read_group(Floats x[GROUP_VECTORS], const Packing *job, int row, int group) {
    int width = job->matrix->num_inputs, count = smaller(width - group * GROUP, GROUP);
    size_t start = (size_t)row * width + group * GROUP;
    if (job->format == FLOAT32) {
        load_group(x, (const float *)job->weights + start, count);
        return;
    }
    const uint16_t *narrow = (const uint16_t *)job->weights + start;
    uint16_t padded[GROUP];
    if (count < GROUP) narrow = memcpy(memset(padded, 0, sizeof padded), narrow, count * sizeof *narrow);
    if (job->format == FLOAT16) {
        for (int i = 0; i < GROUP_VECTORS; i++) x[i] = load_halves(narrow + i * LANES);
    } else {
        uint32_t wide[GROUP];
        for (int i = 0; i < GROUP; i++) wide[i] = (uint32_t)narrow[i] << 16;
        memcpy(x, wide, sizeof wide);
    }
}

static void store_group(uint32_t quads[GROUP / 4], const Floats x[GROUP_VECTORS]) {
    for (int i = 0; i < GROUP_VECTORS; i += 4) store_ints(quads + i * LANES / 4, to_nearest_bytes(x + i));
}

static void pack_bytes(uint32_t *word, size_t stride, const Floats x[GROUP_VECTORS]) {
    uint32_t quads[GROUP / 4];
    store_group(quads, x);
    for (int i = 0; i < GROUP / 4; i++) word[i * stride] = quads[i] ^ WEIGHT_ZERO * 0x01010101u;
}

// The level nearest to each magnitude, or else its index.
INLINE Floats nearest_level(Floats magnitudes, int as_index) {
    Floats result = splat(as_index ? 7 : LEVELS[7] - WEIGHT_ZERO);
    UNROLLED for (int i = 6; i >= 0; i--) {
        Floats border = splat((LEVELS[i] + LEVELS[i + 1]) / 2.0f - WEIGHT_ZERO);
        result = where_less(magnitudes, border, splat(as_index ? i : LEVELS[i] - WEIGHT_ZERO), result);
    }
    return result;
}

// Tries factors around the one that puts the largest weight on the last level, and refits each by least squares.
static float best_factor(const Floats x[GROUP_VECTORS]) {
    float peak = largest_magnitude(x), best = 0, most_explained = 0;
    if (peak < 1e-3f) return 0;
    for (int reach = 90; reach <= 160; reach += 5) {
        Floats cross = splat(0), squares = splat(0);
        UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
            Floats level = nearest_level(magnitude(x[i]) * (reach / peak), 0);
            cross = multiply_add(level, magnitude(x[i]), cross);
            squares = multiply_add(level, level, squares);
        }
        float product = total(cross), factor = product / total(squares);
        if (factor * product > most_explained) most_explained = factor * product, best = factor;
    }
    return best;
}

static void pack_nibbles(uint32_t *word, size_t stride, const Floats x[GROUP_VECTORS]) {
    float factor = best_factor(x);
    Floats indices[GROUP_VECTORS];
    for (int i = 0; i < GROUP_VECTORS; i++) {
        Floats index = nearest_level(magnitude(x[i]) * (factor ? 1 / factor : 0), 1);
        indices[i] = where_less(x[i], splat(0), index + 8.0f, index);
    }
    uint32_t quads[GROUP / 4];
    store_group(quads, indices);
    for (int i = 0; i < GROUP / 8; i++) word[i * stride] = quads[2 * i] | quads[2 * i + 1] << 4;
    memcpy(word + FACTOR_PLANE * stride, &factor, sizeof factor);
}

// Other threads may be packing other rows of the cell.
static void raise_to(uint16_t *value, uint16_t least) {
    _Atomic uint16_t *shared = (_Atomic uint16_t *)value;
    for (uint16_t seen = *shared; seen < least && !atomic_compare_exchange_weak(shared, &seen, least);) {}
}

// The row's first word is at `word`. These three return its scale. Where integers would hide a weight that is not
// finite, that is NaN.
static float pack_rounded(uint32_t *word, uint16_t *lengths, const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    Floats x[GROUP_VECTORS];
    float peak = 1e-30f, poison = 0;
    for (int group = 0; group < num_groups(matrix); group++) {
        read_group(x, job, row, group);
        rotate(x, x);
        peak = fmaxf(peak, largest_magnitude(x));
        poison += x[0][0] * 0;  // after the rotation it depends on the whole group
    }
    for (int group = 0; group < num_groups(matrix); group++, word += PANEL) {
        read_group(x, job, row, group);
        rotate(x, x);
        for (int i = 0; i < GROUP_VECTORS; i++) x[i] *= 127 / peak;
        for (int tier = 0; arithmetic_of(matrix) == SHORT_BYTES && tier < NUM_TIERS; tier++)
            raise_to(lengths + group * NUM_TIERS + tier, rounded_length(span_length(x, tier)));
        (matrix->bits == 8 ? pack_bytes : pack_nibbles)(word, plane_bytes(matrix) / sizeof *word, x);
    }
    return peak / 127 + poison;
}

static float pack_halves(uint32_t *word, float *gain, int lane, const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    const uint16_t *from = (const uint16_t *)job->weights + (size_t)row * matrix->num_inputs;
    uint16_t *to = (uint16_t *)word - (matrix->format == FLOAT16 ? lane : 0);
    size_t plane = plane_bytes(matrix) / sizeof *to, second = matrix->format == FLOAT16 ? LANES : 1;
    float extent = 1e-30f, poison = 0;
    for (int group = 0; group < num_groups(matrix); group++, from += GROUP, to += part_bytes(matrix) / sizeof *to) {
        Floats x[GROUP_VECTORS];
        read_group(x, job, row, group);
        extent = fmaxf(extent, fmaxf(length_of(x), largest_magnitude(x) * (WEIGHTS_LENGTH / 32768)));
        poison += length_of(x) * 0;
        for (unsigned i = 0, count = smaller(matrix->num_inputs - group * GROUP, GROUP); i < count; i++) {
            unsigned strip = i / (2 * LANES) * LANES + i % LANES;
            to[strip % NUM_PLANES * plane + strip / NUM_PLANES * 2 * PANEL + i / LANES % 2 * second] = from[i];
        }
    }
    int exponent;
    frexpf(extent, &exponent);
    *gain = ldexpf(WEIGHTS_LENGTH, -exponent);
    return (arithmetic_of(matrix) == PAIRS ? 1 / *gain : 1) + poison;
}

static float pack_floats(uint32_t *word, const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    const uint32_t *from = (const uint32_t *)job->weights + (size_t)row * matrix->num_inputs;
    size_t plane = plane_bytes(matrix) / sizeof *word;
    for (int i = 0; i < matrix->num_inputs; i++) word[i % NUM_PLANES * plane + i / NUM_PLANES * PANEL] = from[i];
    return 1;
}

static void pack_row(const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    int output = (job->first + row) % matrix->num_outputs, half = (job->first + row) / matrix->num_outputs;
    int panel = output / panel_outputs(matrix), slot = output % panel_outputs(matrix) + half * LANES;
    PanelHead *head = head_at(matrix, panel);
    uint32_t *word = (uint32_t *)cells_at(matrix, panel) + slot;
    float scale = matrix->bits == 32   ? pack_floats(word, job, row)
                  : matrix->bits == 16 ? pack_halves(word, head->gains + slot, slot % LANES, job, row)
                                       : pack_rounded(word, lengths_at(matrix, panel), job, row);
    head->scales[slot] = scale * job->scales[row];
    head->biases[slot] = job->biases[row] * job->scales[row];
}

static void pack_rows(const void *argument, int index, int next, int thread) {
    const Packing *job = argument;
    for (int row = index * ROWS_PER_TASK; row < smaller((index + 1) * ROWS_PER_TASK, job->count); row++)
        pack_row(job, row);
}

size_t matrix_bytes(const Matrix *matrix) {
    size_t size = (uint8_t *)lengths_at(matrix, num_panels(matrix)) - matrix->data;
    return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                 const float *biases, const float *scales) {
    Packing job = {matrix, first, count, weights, format, biases, scales};
    pool_run(pool, pack_rows, &job, divide_up(count, ROWS_PER_TASK));
    pool_rest(pool);
}
