// Rounds weights and lays them out as matrix.h describes.
#include "matrix.h"

#include <string.h>

#define ROWS_PER_TASK PANEL

typedef struct {
    const Matrix *matrix;
    int first, count;
    const void *weights;
    Format format;
    const float *biases;
} Packing;

static void read_group(Floats x[GROUP_VECTORS], const Packing *job, int row, int group) {
    int width = job->matrix->num_inputs, count = smaller(width - group * GROUP, GROUP);
    size_t start = (size_t)row * width + group * GROUP;
    if (job->format == FLOAT32) {
        load_rotated(x, (const float *)job->weights + start, count);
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
    rotate(x, x);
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

static void pack_row(const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    int output = (job->first + row) % matrix->num_outputs, half = (job->first + row) / matrix->num_outputs;
    int panel = output / panel_outputs(matrix), slot = output % panel_outputs(matrix) + half * LANES;
    PanelHead *head = head_at(matrix, panel);
    Floats x[GROUP_VECTORS];
    float peak = 1e-30f, poison = 0;  // the latter becomes NaN if a weight is not finite, and so do the row's results
    for (int group = 0; group < num_groups(matrix); group++) {
        read_group(x, job, row, group);
        if (largest_magnitude(x) > peak) peak = largest_magnitude(x);
        poison += x[0][0] * 0;  // after the rotation it depends on the whole group
    }
    head->scales[slot] = peak / 127 + poison;
    head->biases[slot] = job->biases ? job->biases[row] : 0;
    for (int group = 0; group < num_groups(matrix); group++) {
        read_group(x, job, row, group);
        for (int i = 0; i < GROUP_VECTORS; i++) x[i] *= 127 / peak;
        uint32_t *word = (uint32_t *)cells_at(matrix, panel) + group * PANEL + slot;
        (matrix->bits == 8 ? pack_bytes : pack_nibbles)(word, plane_bytes(matrix) / sizeof *word, x);
    }
}

static void pack_rows(const void *argument, int index, int next, int thread) {
    const Packing *job = argument;
    for (int row = index * ROWS_PER_TASK; row < smaller((index + 1) * ROWS_PER_TASK, job->count); row++)
        pack_row(job, row);
}

size_t matrix_bytes(const Matrix *matrix) {
    return num_planes(matrix) * plane_bytes(matrix) + num_panels(matrix) * sizeof(PanelHead);
}

void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                 const float *biases) {
    Packing job = {matrix, first, count, weights, format, biases};
    pool_run(pool, pack_rows, &job, divide_up(count, ROWS_PER_TASK));
    pool_rest(pool);
}
