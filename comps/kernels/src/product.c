// A task is one panel times all rows, a tile of rows at a time. Every result comes from the same operations in the
// same order, whatever tile it is in.
#include "product.h"

#include <stdlib.h>
#include <string.h>

#define TILE_ROWS (LANES == 16 ? 6 : 4)  // as many as the registers hold

typedef struct {
    const Pool *pool;
    float *to;
    const Rounded *rows;
    int num_rows;
    const Matrix *matrix;
    Finish finish;
    const Matrix *following;
} Product;

// The next panel is fetched a few lines for each group of each tile, so that reading and arithmetic overlap.
typedef struct {
    const uint8_t *next, *end;
    int bytes_per_group;
} Lookahead;

INLINE Ints weights_at(const uint8_t *group, int quad, int half, int bits) {
    if (bits == 8) return load_ints(group + (quad * PANEL + half * LANES) * 4);
    return look_up_nibbles(repeat_table(LEVELS), load_ints(group + (quad / 2 * PANEL + half * LANES) * 4), quad % 2);
}

INLINE void multiply_tile(Floats results[][2], const Product *job, const uint8_t *group, const Rounded *rows,
                          Lookahead *ahead, const int height, const int bits) {
    Floats totals[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < height; r++) totals[r][0] = totals[r][1] = splat(0);
    const uint8_t *fetched = ahead->next;
    for (int left = num_groups(job->matrix); left; left--, group += group_bytes(bits), rows += job->num_rows) {
        const uint8_t *goal = fetched + ahead->bytes_per_group;
        for (goal = goal < ahead->end ? goal : ahead->end; fetched < goal; fetched += CACHE_LINE) prefetch(fetched);
        Ints sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < height; r++) sums[r][0] = sums[r][1] = splat_int(rows[r].offset);
        UNROLLED for (int quad = 0; quad < GROUP / 4; quad++) {
            Ints first = weights_at(group, quad, 0, bits), second = weights_at(group, quad, 1, bits);
            UNROLLED for (int r = 0; r < height; r++) {
                int32_t values;
                memcpy(&values, rows[r].values + 4 * quad, 4);
                sums[r][0] = dot(sums[r][0], first, splat_int(values));
                sums[r][1] = dot(sums[r][1], second, splat_int(values));
            }
        }
        UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats scale = splat(rows[r].scale);
                if (bits == 4) scale *= load_halves(group + PANEL * GROUP / 2 + half * LANES * 2);
                totals[r][half] = multiply_add(to_floats(sums[r][half]), scale, totals[r][half]);
            }
        }
    }
    ahead->next = fetched;
    UNROLLED for (int r = 0; r < height; r++) results[r][0] = totals[r][0], results[r][1] = totals[r][1];
}

// Makes the height and the bits constants, so that each case keeps its sums in registers.
static __attribute__((noinline)) void multiply_any_tile(Floats results[][2], const Product *job, const uint8_t *groups,
                                                        const Rounded *rows, Lookahead *ahead, int height) {
#define CASE(HEIGHT)                                                                            \
    if (HEIGHT <= TILE_ROWS && height == HEIGHT) {                                              \
        if (job->matrix->bits == 8) multiply_tile(results, job, groups, rows, ahead, HEIGHT, 8); \
        else multiply_tile(results, job, groups, rows, ahead, HEIGHT, 4);                       \
    }
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
}

// The normal distribution's integral up to x, by formula 26.2.17 of Abramowitz and Stegun.
INLINE Floats normal_integral(Floats x) {
    static const float terms[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats t = 1.0f / multiply_add(magnitude(x), splat(0.2316419f), splat(1)), series = splat(0);
    UNROLLED for (int i = 0; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
    Floats tail = series * t * 0.398942280f * exponential(x * x * -0.5f);
    return where_less(x, splat(0), tail, 1.0f - tail);
}

INLINE Floats activate(Floats x, Finish finish) {
    if (finish == GELU) return x * normal_integral(x);
    Floats slope = finish == SILU ? splat(-1) : multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f));
    return x / (1.0f + exponential(x * slope));
}

// `count` outputs are left in the row.
INLINE void finish_row(float *to, int count, const Floats results[2], const PanelHead *head, const Product *job) {
    Floats x[2];
    UNROLLED for (int half = 0; half < 2; half++)
        x[half] = multiply_add(results[half], load(head->scales + half * LANES), load(head->biases + half * LANES));
    if (job->matrix->gated) {
        store_some(to, activate(x[0], job->finish) * x[1], count);
        return;
    }
    UNROLLED for (int half = 0; half < 2; half++, to += LANES, count -= LANES) {
        if (job->finish == ADD) x[half] += load_some(to, count);
        else if (job->finish != STORE) x[half] = activate(x[half], job->finish);
        store_some(to, x[half], count);
    }
}

static Lookahead look_ahead(const Product *job, int next, int thread) {
    const Matrix *matrix = next < 0 ? job->following : job->matrix;
    if (!matrix) return (Lookahead){job->matrix->data, job->matrix->data, 0};
    const uint8_t *panel = panel_at(matrix, next < 0 ? pool_share_start(job->pool, thread, num_panels(matrix)) : next);
    int num_turns = divide_up(job->num_rows, TILE_ROWS) * num_groups(job->matrix);
    return (Lookahead){panel, panel + panel_bytes(matrix), divide_up(panel_bytes(job->matrix), num_turns)};
}

static void multiply_panel(const void *argument, int index, int next, int thread) {
    const Product *job = argument;
    const PanelHead *head = (const PanelHead *)panel_at(job->matrix, index);
    int width = job->matrix->num_outputs, column = index * panel_outputs(job->matrix);
    Lookahead ahead = look_ahead(job, next, thread);
    for (int row = 0, height; row < job->num_rows; row += height) {
        int left = job->num_rows - row;
        height = left >= 2 * TILE_ROWS ? TILE_ROWS : even_part(left, TILE_ROWS);
        float *to = job->to + (size_t)row * width + column;
        for (int r = 0; r < height; r++) prefetch(to + (size_t)r * width), prefetch(to + (size_t)r * width + LANES);
        Floats results[TILE_ROWS][2];
        multiply_any_tile(results, job, (const uint8_t *)(head + 1), job->rows + row, &ahead, height);
        for (int r = 0; r < height; r++) finish_row(to + (size_t)r * width, width - column, results[r], head, job);
    }
}

void multiply(Pool *pool, float *to, const Rounded *rows, int num_rows, const Matrix *matrix, Finish finish,
              const Matrix *following) {
    Product job = {pool, to, rows, num_rows, matrix, finish, following};
    pool_run(pool, multiply_panel, &job, num_panels(matrix));
}

int linear(Pool *pool, float *to, const float *from, int num_rows, const Matrix *matrix, Finish finish) {
    Rounded *rows = malloc(sizeof *rows * MAX_ROWS * num_groups(matrix));
    if (!rows) return 0;
    for (int row = 0, count; row < num_rows; row += count) {
        count = even_part(num_rows - row, MAX_ROWS);
        round_rows(pool, rows, from + (size_t)row * matrix->num_inputs, count, matrix->num_inputs);
        multiply(pool, to + (size_t)row * matrix->num_outputs, rows, count, matrix, finish, NULL);
    }
    pool_rest(pool);
    free(rows);
    return 1;
}
