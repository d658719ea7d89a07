// Lays weights out as matrix.h describes.
#include "packing.h"

#define ROWS_PER_TASK PANEL

void read_group(Floats x[GROUP_VECTORS], const Packing *job, int row, int group) {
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

static float pack_halves(uint32_t *word, float *gain, int lane, const Packing *job, int row) {
    const Matrix *matrix = job->matrix;
    const uint16_t *from = (const uint16_t *)job->weights + (size_t)row * matrix->num_inputs;
    uint16_t *to = (uint16_t *)word - (matrix->format == FLOAT16 ? lane : 0);
    size_t plane = plane_bytes(matrix) / sizeof *to, second = matrix->format == FLOAT16 ? LANES : 1;
    float extent = 1e-30f, poison = 0;
    for (int group = 0; group < num_groups(matrix); group++, from += GROUP, to += part_bytes(matrix) / sizeof *to) {
        Floats x[GROUP_VECTORS];
        read_group(x, job, row, group);
        extent = fmaxf(extent, extent_of(x));
        poison += length_of(x) * 0;
        for (unsigned i = 0, count = smaller(matrix->num_inputs - group * GROUP, GROUP); i < count; i++) {
            unsigned strip = i / (2 * LANES) * LANES + i % LANES;
            to[strip % NUM_PLANES * plane + strip / NUM_PLANES * 2 * PANEL + i / LANES % 2 * second] = from[i];
        }
    }
    *gain = gain_for(extent);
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
    Place place = {panel, slot};
    uint32_t *word = first_word(matrix, place);
    float scale = matrix->bits == 32   ? pack_floats(word, job, row)
                  : matrix->bits == 16 ? pack_halves(word, head->gains + slot, slot % LANES, job, row)
                  : job->quantised     ? pack_codes(job, row, place)
                                       : pack_rounded(job, row, place);
    head->scales[slot] = scale * job->scales[row];
    head->biases[slot] = job->biases[row] * (job->quantised ? 1 : job->scales[row]);
}

static void pack_rows(const void *argument, int index, int next, int thread) {
    const Packing *job = argument;
    for (int row = index * ROWS_PER_TASK; row < smaller((index + 1) * ROWS_PER_TASK, job->count); row++)
        pack_row(job, row);
}

size_t matrix_bytes(const Matrix *matrix) {
    const float *end = input_scales_at(matrix) + (matrix->has_input_scales ? num_groups(matrix) * GROUP : 0);
    size_t size = (const uint8_t *)end - matrix->data;
    return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                 const float *biases, const float *scales) {
    Packing job = {matrix, first, count, weights, NULL, format, biases, scales};
    pool_run(pool, pack_rows, &job, divide_up(count, ROWS_PER_TASK));
    pool_rest(pool);
}

void matrix_pack_quantised(Pool *pool, const Matrix *matrix, int first, int count, const Quantised *rows,
                           const float *biases, const float *factors) {
    if (matrix->is_reordered) memcpy(order_at(matrix), rows->order, num_columns(matrix) * sizeof *rows->order);
    Packing job = {matrix, first, count, .quantised = rows, .biases = biases, .scales = factors};
    pool_run(pool, pack_rows, &job, divide_up(count, ROWS_PER_TASK));
    pool_rest(pool);
}
