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
INLINE float choose_scale(RowBytes *to, const Floats x[GROUP_VECTORS]) {
    float peak = largest_magnitude(x) + 1e-18f, scale = peak * (1.0f / ACTIVATION_LIMIT);
#if SHORT_SUMS
    float length = span_length(x, 0), fitting = length * (1.0f / USUAL_LENGTH);
    if (fitting < 1.2f * scale) scale = fitting > scale ? fitting : scale;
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

// Zeroes the `count` largest of a run's values, and gives them, their places, and the largest magnitude that is left.
INLINE float take_outliers(float *taken, int *places, int count, Floats *x, int num_vectors) {
    Floats keys[GROUP_VECTORS], peaks = splat(0);  // magnitudes that end in their places, so that no two are equal
    UNROLLED for (int v = 0; v < num_vectors; v++) {
        Ints numbers = to_nearest_ints(lane_numbers() + (float)(v * LANES));
        keys[v] = (Floats)(((Ints)(magnitude(x[v]) + 1e-18f) & splat_int(-GROUP)) | numbers);
        peaks = maximum(peaks, keys[v]);
    }
    float peak = largest(peaks);
    UNROLLED for (int i = 0; i < count; i++) {
        memcpy(places + i, &peak, sizeof peak);
        places[i] &= num_vectors * LANES - 1;
        taken[i] = ((const float *)x)[places[i]];
        peaks = splat(0);
        UNROLLED for (int v = 0; v < num_vectors; v++)
            peaks = maximum(peaks, where_less(keys[v], splat(peak), keys[v], splat(0)));
        if (i + 1 == count)
            UNROLLED for (int v = 0; v < num_vectors; v++) x[v] = where_less(keys[v], splat(peak), x[v], splat(0));
        peak = largest(peaks);
    }
    return peak;
}

// The totals of the lanes whose bytes fall into the first half of a word, and of the others.
INLINE void total_halves(float totals[2], Floats x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2)
        if (distance != 2) x += swap_lanes(x, distance);
    totals[0] = x[0], totals[1] = x[2];
}

// The least scale at which a short sum cannot wrap, whatever our own weights are, and however these values round.
INLINE float fitting_scale(const Floats *x, int num_vectors) {
    Floats sums = splat(0);
    UNROLLED for (int v = 0; v < num_vectors; v++) sums += magnitude(x[v]);
    float totals[2];
    total_halves(totals, sums);
    return (totals[0] > totals[1] ? totals[0] : totals[1]) * (1.0f / (INT16_MAX / LARGEST_ROTATED_LEVEL - GROUP / 4));
}

INLINE int32_t pair_of(int low, int high) { return (uint16_t)low | (uint32_t)high << 16; }

// Leaves whole numbers in `x`. Stored levels are small enough for any short sum.
INLINE void round_run(Run *run, Floats *x, int first_column, int width, int num_outliers, int zero) {
    const int num_vectors = width / LANES;
    Floats poison = splat(0), sums = splat(0);
    UNROLLED for (int v = 0; v < num_vectors; v++) poison = multiply_add(x[v], splat(0), poison);
    float outliers[2], totals[2];
    int places[2], sum_of_outliers = 0;
    float scale = take_outliers(outliers, places, num_outliers, x, num_vectors) * (1.0f / INT8_MAX);
    float least = num_outliers ? fabsf(outliers[0]) * (2.0f / 32760) : SHORT_SUMS ? fitting_scale(x, num_vectors) : 0;
    scale = least > scale ? least : scale;
    Floats gain = splat(1 / scale);
    UNROLLED for (int v = 0; v < num_vectors; v++) sums += x[v] = to_floats(to_nearest_ints(x[v] * gain));
    UNROLLED for (int i = 0; i < num_outliers; i++) {
        int value = (int16_t)((Words)to_nearest_ints(outliers[i] * gain))[0], byte = places[i] % 4;
        int32_t placed = SHORT_SUMS && byte >= 2 ? pair_of(0, value) : pair_of(value, 0);
        run->outliers[i] = (Outlier){(first_column + places[i]) / 4, 1 << 8 * byte, placed};
        sum_of_outliers += value;
    }
    total_halves(totals, sums);
    Words halves = (Words)to_nearest_ints((Floats){totals[0], totals[1]});
    run->scale = scale + total(poison);
    run->offsets = pair_of(halves[0] * -zero, halves[1] * -zero);
    run->sums = pair_of(-halves[0] - halves[1], -sum_of_outliers);
}

INLINE void store_runs_of(RowRuns *to, Floats x[GROUP_VECTORS], int width, int num_outliers, Code code) {
    for (int i = 0; i < GROUP / width; i++) {
        Run *run = (Run *)(to->runs + i * run_bytes(FINE_NIBBLES));
        round_run(run, x + i * width / LANES, i * width, width, num_outliers, level_zero(code));
    }
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 4)
        store_ints(to->values + v * LANES, in_order(to_nearest_bytes(x + v)));
}

// Our own weights have runs of a whole group.
static void store_runs(RowRuns *to, Floats x[GROUP_VECTORS], int width, Code code) {
    if (code == ROTATED) store_runs_of(to, x, GROUP, 0, code);
    else if (width == GROUP) store_runs_of(to, x, GROUP, run_outliers(NIBBLES), code);
    else if (width == GROUP / 2) store_runs_of(to, x, GROUP / 2, run_outliers(FINE_NIBBLES), code);
    else store_runs_of(to, x, SHORTEST_RUN, run_outliers(FINE_NIBBLES), code);
}

// The nearest bfloat16, or of two the even one, in the low half of each word.
INLINE Ints to_bfloat16(Floats x) { return (Ints)(((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16); }

// Short loops, since a processor overlaps more of their turns than it would of one long chain of steps.
static void store_groups(uint8_t *to, size_t stride, Floats groups[][GROUP_VECTORS], int count, const Matrix *matrix) {
    const Arithmetic arithmetic = arithmetic_of(matrix);
    float gains[BATCH];
    if (matrix->bits <= 8 && matrix->code == ROTATED)
        for (int i = 0; i < count; i++) rotate(groups[i], groups[i]);
    if (arithmetic == FLOATS) {
        for (int i = 0; i < count; i++) memcpy(to + i * stride, groups[i], sizeof *groups);
    } else if (is_nibbles(arithmetic)) {
        for (int i = 0; i < count; i++)
            store_runs((RowRuns *)(to + i * stride), groups[i], run_width(matrix), matrix->code);
    } else if (arithmetic <= BYTES) {
        for (int i = 0; i < count; i++) gains[i] = choose_scale((RowBytes *)(to + i * stride), groups[i]);
        for (int i = 0; i < count; i++) store_bytes((RowBytes *)(to + i * stride), groups[i], gains[i]);
    } else {
        for (int i = 0; i < count; i++) gains[i] = ROW_LENGTH / (length_of(groups[i]) + 1e-18f);
        for (int i = 0; i < count; i++) {
            RowPairs *row = (RowPairs *)(to + i * stride);
            row->scale = 1 / gains[i];
            UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 2) {
                Floats first = groups[i][v], second = groups[i][v + 1];
                store_ints(row->pairs + v / 2 * LANES, arithmetic <= PAIRS
                                                           ? pair_up(first, second, splat(gains[i]))
                                                           : join_halves(to_bfloat16(first), to_bfloat16(second)));
            }
        }
    }
}

INLINE void scale_inputs(Floats x[GROUP_VECTORS], const float *scales) {
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) x[v] *= load(scales + v * LANES);
}

void prepare_group(void *to, const Matrix *matrix, int group, const float *from, int num_rows) {
    size_t size = prepared_group_bytes(arithmetic_of(matrix));
    for (int row = 0; row < num_rows; row += BATCH) {
        Floats groups[BATCH][GROUP_VECTORS];
        int count = smaller(num_rows - row, BATCH);
        for (int i = 0; i < count; i++)
            load_group(groups[i], from + (row + i) * GROUP, matrix->num_inputs - group * GROUP);
        if (matrix->has_input_scales)
            for (int i = 0; i < count; i++) scale_inputs(groups[i], input_scales_at(matrix) + group * GROUP);
        store_groups((uint8_t *)to + (group * num_rows + row) * size, size, groups, count, matrix);
    }
}

static void fetch_row(const Preparing *job, int row) {
    if (row < 0 || row >= job->num_rows) return;
    size_t width = job->matrix->num_inputs;
    for (size_t i = 0; i < width; i += CACHE_LINE / sizeof(float)) prefetch(job->from + row * width + i);
}

// `order` has `count` columns left.
static void gather_group(Floats *group, const float *row, const int32_t *order, int count, Norm norm, Moments of_row) {
    float *to = memset(group, 0, GROUP * sizeof *to);
    for (int i = 0; i < smaller(count, GROUP); i++) {
        int input = order[i];
        if (input < 0) continue;
        float x = norm.weight ? (row[input] - of_row.mean) * of_row.gain * norm.weight[input] : row[input];
        to[i] = norm.bias ? x + norm.bias[input] : x;
    }
}

void prepare_row(void *to, const Matrix *matrix, const float *from, int row, int num_rows, Norm norm, float epsilon) {
    int width = matrix->num_inputs;
    size_t size = prepared_group_bytes(arithmetic_of(matrix)), stride = num_rows * size;
    const int32_t *order = matrix->is_reordered ? order_at(matrix) : NULL;
    const float *scales = matrix->has_input_scales ? input_scales_at(matrix) : NULL;
    Moments of_row = norm.weight ? moments(from, width, norm, epsilon) : (Moments){0, 1};
    for (int group = 0; group < num_groups(matrix); group += BATCH) {
        Floats groups[BATCH][GROUP_VECTORS];
        int count = smaller(num_groups(matrix) - group, BATCH);
        for (int i = 0, column = group * GROUP; i < count; i++, column += GROUP) {
            if (order) gather_group(groups[i], from, order + column, num_columns(matrix) - column, norm, of_row);
            else if (!norm.weight) load_group(groups[i], from + column, width - column);
            else UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
                groups[i][v] = normalized(from, column + v * LANES, width, norm, of_row);
            if (scales) scale_inputs(groups[i], scales + column);
        }
        store_groups((uint8_t *)to + group * stride + row * size, stride, groups, count, matrix);
    }
}

static void prepare_some_rows(const void *argument, int index, int next, int thread) {
    const Preparing *job = argument;
    int first = index * ROWS_PER_TASK;
    for (int row = first; row < smaller(first + ROWS_PER_TASK, job->num_rows); row++) {
        fetch_row(job, row + 1 < first + ROWS_PER_TASK ? row + 1 : next * ROWS_PER_TASK);
        const float *from = job->from + (size_t)row * job->matrix->num_inputs;
        prepare_row(job->to, job->matrix, from, row, job->num_rows, job->norm, job->epsilon);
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
