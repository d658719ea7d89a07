#include "activations.h"

#include <math.h>

#include "matrix.h"

#define ROWS_PER_TASK 4
#define BATCH 16

typedef struct {
    Rounded *to;
    const float *from;
    const int32_t *picks;
    int num_rows, width;
    Norm norm;
    float epsilon;
} Rounding;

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

// Two short loops, since a processor overlaps more of their turns than it would of one long chain of steps.
static void round_groups(Rounded *to, size_t stride, Floats rotated[][GROUP_VECTORS], int count) {
    float gains[BATCH];
    for (int i = 0; i < count; i++) {
        float peak = largest_magnitude(rotated[i]) + 1e-20f;
        gains[i] = ACTIVATION_LIMIT / peak;
        to[i * stride].scale = peak * (1.0f / ACTIVATION_LIMIT);
    }
    for (int i = 0; i < count; i++, to += stride) {
        Ints sums = splat_int(0);
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 4) {
            const Floats *x = rotated[i] + v, gain = splat(gains[i]);
            Ints bytes = to_nearest_bytes((Floats[]){x[0] * gain, x[1] * gain, x[2] * gain, x[3] * gain});
            store_ints(to->values + v * LANES, bytes);
            sums = dot(sums, splat_int(0x01010101), bytes);
        }
        to->offset = -WEIGHT_ZERO * total_of_ints(sums);
    }
}

void round_group(Rounded *to, const float *from, size_t stride, int num_rows, int num_columns) {
    for (int row = 0; row < num_rows; row += BATCH) {
        Floats rotated[BATCH][GROUP_VECTORS];
        int count = smaller(num_rows - row, BATCH);
        for (int i = 0; i < count; i++) load_rotated(rotated[i], from + (row + i) * stride, num_columns);
        round_groups(to + row, 1, rotated, count);
    }
}

INLINE const float *row_at(const Rounding *job, int row) {
    return job->from + (size_t)(job->picks ? job->picks[row] : row) * job->width;
}

INLINE void load_group(Floats to[GROUP_VECTORS], const Rounding *job, const float *row, int column, Moments of_row) {
    if (!job->norm.weight) {
        load_rotated(to, row + column, job->width - column);
        return;
    }
    Floats x[GROUP_VECTORS];
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++)
        x[i] = normalized(row, column + i * LANES, job->width, job->norm, of_row);
    rotate(to, x);
}

static void fetch_row(const Rounding *job, int row) {
    if (row < 0 || row >= job->num_rows) return;
    const float *from = row_at(job, row);
    for (int i = 0; i < job->width; i += CACHE_LINE / sizeof *from) prefetch(from + i);
}

static void round_some_rows(const void *argument, int index, int next, int thread) {
    const Rounding *job = argument;
    int first = index * ROWS_PER_TASK, num_groups = divide_up(job->width, GROUP);
    for (int row = first; row < smaller(first + ROWS_PER_TASK, job->num_rows); row++) {
        fetch_row(job, row + 1 < first + ROWS_PER_TASK ? row + 1 : next * ROWS_PER_TASK);
        const float *from = row_at(job, row);
        Moments of_row = job->norm.weight ? moments(from, job->width, job->norm, job->epsilon) : (Moments){0, 1};
        for (int group = 0; group < num_groups; group += BATCH) {
            Floats rotated[BATCH][GROUP_VECTORS];
            int count = smaller(num_groups - group, BATCH);
            for (int i = 0; i < count; i++) load_group(rotated[i], job, from, (group + i) * GROUP, of_row);
            round_groups(job->to + group * job->num_rows + row, job->num_rows, rotated, count);
        }
    }
}

size_t prepared_row_bytes(const Matrix *matrix) { return num_groups(matrix) * sizeof(Rounded); }

void prepare_rows(Pool *pool, void *to, const Matrix *matrix, const float *from, const int32_t *picks, int num_rows,
                  Norm norm, float epsilon) {
    Rounding job = {to, from, picks, num_rows, matrix->num_inputs, norm, epsilon};
    pool_run(pool, round_some_rows, &job, divide_up(num_rows, ROWS_PER_TASK));
}
