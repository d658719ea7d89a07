#include "activations.h"

#include <math.h>
#include <string.h>

#define ROWS_PER_TASK 4
#define BATCH 16
#define USUAL_LENGTH 146  // fits a `span_length` of 219, which weights of a normal distribution seldom exceed

typedef struct {
    uint8_t *to;
    const Matrix *matrix;
    const float *from;
    int num_rows;
    Norm norm;
    float epsilon;
} Preparing;

typedef struct {
    float mean, gain;
} Moments;

INLINE Moments moments(const float *row, int width, Norm norm, float epsilon) {
    Floats sums = splat(0), squares = splat(0);
    if (norm.bias)
        for (int i = 0; i < width; i += LANES) sums += load_some(row + i, width - i);
    float mean = total(sums) / width;
    for (int i = 0; i < width; i += LANES) {
        Floats x = where_less(lane_numbers(), splat(width - i), load_some(row + i, width - i) - mean, splat(0));
        squares = multiply_add(x, x, squares);
    }
    return (Moments){mean, 1 / sqrtf(total(squares) / width + epsilon)};
}

INLINE Floats normalized(const float *row, int column, int width, Norm norm, Moments of_row) {
    int count = width - column;
    Floats x = (load_some(row + column, count) - of_row.mean) * of_row.gain * load_some(norm.weight + column, count);
    if (norm.bias) x += load_some(norm.bias + column, count);
    return x;
}

void normalize(float *to, const float *from, int width, Norm norm, float epsilon) {
    Moments of_row = moments(from, width, norm, epsilon);
    for (int i = 0; i < width; i += LANES) store_some(to + i, normalized(from, i, width, norm, of_row), width - i);
}

// Sets the scale, and gives its inverse. With SHORT_SUMS, values that are a little too long for the usual weights give
// up as much as a sixth of their range to fit. Those around an outlier, which are far too long, keep theirs.
INLINE float choose_scale(RowBytes *to, const Floats x[GROUP_VECTORS], Arithmetic arithmetic) {
    float peak = largest_magnitude(x) + 1e-18f, scale = peak * (1.0f / ACTIVATION_LIMIT);
#if SHORT_SUMS
    float length = span_length(x, 0), fitting = length * (1.0f / USUAL_LENGTH);
    if (arithmetic == SHORT_BYTES && fitting < 1.2f * scale) scale = fitting > scale ? fitting : scale;
    to->lengths[0] = rounded_length(length / scale), to->lengths[1] = rounded_length(span_length(x, 1) / scale);
#endif
    to->scale = scale;
    return 1 / scale;
}

static void store_bytes(RowBytes *to, const Floats x[GROUP_VECTORS], float gain) {
    Ints sums = splat_int(0);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 4) {
        Ints bytes = to_nearest_bytes((Floats[]){x[v] * gain, x[v + 1] * gain, x[v + 2] * gain, x[v + 3] * gain});
        store_ints(to->values + v * LANES, bytes);
        sums = dot(sums, splat_int(0x01010101), bytes);
#if SHORT_SUMS
        HalfWords offsets = -(HalfWords)dot_short(splat_int(0), splat_int(WEIGHT_ZERO * 0x01010101u), bytes);
        UNROLLED for (int span = 2; span <= SPAN; span *= 2) {
            offsets += (HalfWords)swap_lanes((Floats)offsets, span / 2);
            int32_t *of_tier = to->span_offsets + (span < SPAN) * NUM_SPANS;
            if (span >= SPAN / 2)
                UNROLLED for (int i = 0; i < LANES; i += span) of_tier[(v * LANES / 4 + i) / span] = ((Words)offsets)[i];
        }
#endif
    }
    to->offset = -WEIGHT_ZERO * total_of_ints(sums);
}

// The nearest bfloat16, or of two the even one, in the low half of each word.
INLINE Ints to_bfloat16(Floats x) { return (Ints)(((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16); }

// Short loops, since a processor overlaps more of their turns than it would of one long chain of steps.
static void store_groups(uint8_t *to, size_t stride, Floats groups[][GROUP_VECTORS], int count, Arithmetic arithmetic) {
    float gains[BATCH];
    if (arithmetic == FLOATS) {
        for (int i = 0; i < count; i++) memcpy(to + i * stride, groups[i], sizeof *groups);
    } else if (arithmetic <= BYTES) {
        for (int i = 0; i < count; i++) rotate(groups[i], groups[i]);
        for (int i = 0; i < count; i++) gains[i] = choose_scale((RowBytes *)(to + i * stride), groups[i], arithmetic);
        for (int i = 0; i < count; i++) store_bytes((RowBytes *)(to + i * stride), groups[i], gains[i]);
    } else {
        for (int i = 0; i < count; i++) gains[i] = ROW_LENGTH / (length_of(groups[i]) + 1e-18f);
        for (int i = 0; i < count; i++) {
            RowPairs *row = (RowPairs *)(to + i * stride);
            row->scale = 1 / gains[i];
            UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 2) {
                Floats first = groups[i][v], second = groups[i][v + 1];
                store_ints(row->pairs + v / 2 * LANES, arithmetic == PAIRS
                                                           ? pair_up(first, second, splat(gains[i]))
                                                           : join_halves(to_bfloat16(first), to_bfloat16(second)));
            }
        }
    }
}

void prepare_group(void *to, const Matrix *matrix, int group, const float *from, int num_rows) {
    size_t size = prepared_group_bytes(arithmetic_of(matrix));
    for (int row = 0; row < num_rows; row += BATCH) {
        Floats groups[BATCH][GROUP_VECTORS];
        int count = smaller(num_rows - row, BATCH);
        for (int i = 0; i < count; i++)
            load_group(groups[i], from + (row + i) * GROUP, matrix->num_inputs - group * GROUP);
        store_groups((uint8_t *)to + (group * num_rows + row) * size, size, groups, count, arithmetic_of(matrix));
    }
}

static void fetch_row(const Preparing *job, int row) {
    if (row < 0 || row >= job->num_rows) return;
    size_t width = job->matrix->num_inputs;
    for (size_t i = 0; i < width; i += CACHE_LINE / sizeof(float)) prefetch(job->from + row * width + i);
}

static void prepare_row(const Preparing *job, int row) {
    int width = job->matrix->num_inputs;
    size_t size = prepared_group_bytes(arithmetic_of(job->matrix)), stride = job->num_rows * size;
    const float *from = job->from + (size_t)row * width;
    Moments of_row = job->norm.weight ? moments(from, width, job->norm, job->epsilon) : (Moments){0, 1};
    for (int group = 0; group < num_groups(job->matrix); group += BATCH) {
        Floats groups[BATCH][GROUP_VECTORS];
        int count = smaller(num_groups(job->matrix) - group, BATCH);
        for (int i = 0, column = group * GROUP; i < count; i++, column += GROUP) {
            if (!job->norm.weight) load_group(groups[i], from + column, width - column);
            else UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
                groups[i][v] = normalized(from, column + v * LANES, width, job->norm, of_row);
        }
        store_groups(job->to + group * stride + row * size, stride, groups, count, arithmetic_of(job->matrix));
    }
}

static void prepare_some_rows(const void *argument, int index, int next, int thread) {
    const Preparing *job = argument;
    int first = index * ROWS_PER_TASK;
    for (int row = first; row < smaller(first + ROWS_PER_TASK, job->num_rows); row++) {
        fetch_row(job, row + 1 < first + ROWS_PER_TASK ? row + 1 : next * ROWS_PER_TASK);
        prepare_row(job, row);
    }
}

size_t prepared_row_bytes(const Matrix *matrix) {
    return num_groups(matrix) * prepared_group_bytes(arithmetic_of(matrix));
}

void prepare_rows(Pool *pool, void *to, const Matrix *matrix, const float *from, int num_rows, Norm norm,
                  float epsilon) {
    Preparing job = {to, matrix, from, num_rows, norm, epsilon};
    pool_run(pool, prepare_some_rows, &job, divide_up(num_rows, ROWS_PER_TASK));
}
