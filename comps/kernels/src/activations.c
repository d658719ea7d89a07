#include "activations.h"

#include <math.h>

#include "matrix.h"

#define ROWS_PER_TASK 8
#define FEW_VALUES 4096  // one thread rounds so many in about the time that it takes to share them out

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

INLINE void round_group(Rounded *to, const Floats x[GROUP_VECTORS]) {
    float peak = largest_magnitude(x) + 1e-20f;
    Floats gain = splat(ACTIVATION_LIMIT / peak), sums = splat(0);
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
        Ints values = to_nearest_ints(x[i] * gain);
        store_bytes(to->values + i * LANES, values);
        sums += to_floats(values);
    }
    to->scale = peak * (1.0f / ACTIVATION_LIMIT);
    to->offset = to_nearest_ints(splat(-WEIGHT_ZERO * total(sums)))[0];
}

// A task is a group of columns, since the thread that computed those columns still has them in its cache.
static void round_columns(const void *argument, int group, int next, int thread) {
    const Rounding *job = argument;
    for (int row = 0; row < job->num_rows; row++) {
        const float *from = job->from + (size_t)row * job->width + group * GROUP;
        Floats x[GROUP_VECTORS];
        load_rotated(x, from, job->width - group * GROUP);
        round_group(&job->to[group * job->num_rows + row], x);
    }
}

void round_rows(Pool *pool, Rounded *to, const float *from, int num_rows, int width) {
    Rounding job = {.to = to, .from = from, .num_rows = num_rows, .width = width};
    pool_run_if(num_rows * width > FEW_VALUES, pool, round_columns, &job, divide_up(width, GROUP));
}

static void normalize_and_round(const void *argument, int index, int next, int thread) {
    const Rounding *job = argument;
    for (int row = index * ROWS_PER_TASK; row < smaller((index + 1) * ROWS_PER_TASK, job->num_rows); row++) {
        const float *from = job->from + (size_t)(job->picks ? job->picks[row] : row) * job->width;
        Moments of_row = moments(from, job->width, job->norm, job->epsilon);
        for (int group = 0; group * GROUP < job->width; group++) {
            Floats x[GROUP_VECTORS];
            UNROLLED for (int i = 0; i < GROUP_VECTORS; i++)
                x[i] = normalized(from, group * GROUP + i * LANES, job->width, job->norm, of_row);
            rotate(x);
            round_group(&job->to[group * job->num_rows + row], x);
        }
    }
}

void normalize_and_round_rows(Pool *pool, Rounded *to, const float *from, const int32_t *picks, int num_rows,
                              int width, Norm norm, float epsilon) {
    Rounding job = {to, from, picks, num_rows, width, norm, epsilon};
    pool_run(pool, normalize_and_round, &job, divide_up(num_rows, ROWS_PER_TASK));
}
