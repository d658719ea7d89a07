// A panel is multiplied by all rows, a tile of rows at a time. Every result comes from the same operations in the
// same order, whatever tile it is in.
#include "product.h"

#include <string.h>

#define TILE_ROWS (LANES == 16 ? 6 : 4)  // as many as the registers hold

typedef struct {
    const Pool *pool;
    void *to;  // floats, or rounded rows
    int panels_per_task;
    const Rounded *rows;
    int num_rows;
    const Matrix *matrix;
    Epilogue epilogue;
    const Matrix *following;
} Product;

typedef struct {
    const uint8_t *cells;
    const PanelHead *head;
    size_t plane_bytes;
    int num_planes;
} Panel;

typedef struct {
    Panel panel;
    Panel coming;  // some planes of the next panel; each tile fetches its share, so that reading and arithmetic overlap
    const Rounded *rows;
    int num_groups, group_stride;
} Tile;

INLINE void multiply_tile(Floats results[][2], const Tile *tile, const int height, const int bits) {
    Floats totals[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < height; r++) totals[r][0] = totals[r][1] = splat(0);
    const Rounded *rows = tile->rows;
    for (int group = 0; group < tile->num_groups; group++, rows += tile->group_stride) {
        for (int plane = 0; plane < tile->coming.num_planes; plane++) {
            const uint8_t *cell = tile->coming.cells + plane * tile->coming.plane_bytes + group * CELL_BYTES;
            UNROLLED for (int line = 0; line < CELL_BYTES; line += CACHE_LINE) prefetch(cell + line);
        }
        Ints sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < height; r++) sums[r][0] = sums[r][1] = splat_int(rows[r].offset);
        const uint8_t *cell = tile->panel.cells + group * CELL_BYTES;
        UNROLLED for (int quad = 0; quad < GROUP / 4; quad++) {
            Ints first = load_ints(cell), second = load_ints(cell + sizeof first);
            if (bits == 4) {
                first = look_up_nibbles(repeat_table(LEVELS), first, quad % 2);
                second = look_up_nibbles(repeat_table(LEVELS), second, quad % 2);
            }
            if (bits == 8 || quad % 2) cell += tile->panel.plane_bytes;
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
                if (bits == 4) scale *= load((const float *)cell + half * LANES);
                totals[r][half] = multiply_add(to_floats(sums[r][half]), scale, totals[r][half]);
            }
        }
    }
    const PanelHead *head = tile->panel.head;
    UNROLLED for (int half = 0; half < 2; half++) {
        Floats scales = load(head->scales + half * LANES), biases = load(head->biases + half * LANES);
        UNROLLED for (int r = 0; r < height; r++) results[r][half] = multiply_add(totals[r][half], scales, biases);
    }
}

// Makes the height and the bits constants, so that each case keeps its sums in registers.
static __attribute__((noinline)) void multiply_any_tile(Floats results[][2], const Tile *tile, int height, int bits) {
#define CASE(HEIGHT)                                            \
    if (HEIGHT <= TILE_ROWS && height == HEIGHT) {              \
        if (bits == 8) multiply_tile(results, tile, HEIGHT, 8); \
        else multiply_tile(results, tile, HEIGHT, 4);           \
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

INLINE Floats activate(Floats x, Epilogue epilogue) {
    if (epilogue == GELU) return x * normal_integral(x);
    Floats slope = epilogue == SILU ? splat(-1) : multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f));
    return x / (1.0f + exponential(x * slope));
}

// `count` outputs are left in each row.
INLINE void store_tile(float *to, size_t stride, int count, Floats results[][2], int height, int gated,
                       Epilogue epilogue) {
    for (int r = 0; r < height; r++, to += stride) {
        if (gated) {
            store_some(to, activate(results[r][0], epilogue) * results[r][1], count);
            continue;
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            Floats x = results[r][half];
            if (epilogue == ADD) x += load_some(to + half * LANES, count - half * LANES);
            else if (epilogue != STORE) x = activate(x, epilogue);
            store_some(to + half * LANES, x, count - half * LANES);
        }
    }
}

static Panel panel_at(const Matrix *matrix, int index) {
    return (Panel){cells_at(matrix, index), head_at(matrix, index), plane_bytes(matrix), num_planes(matrix)};
}

// The panel that a thread will probably read after the last of a task, or one without planes.
static Panel panel_after(const Product *job, int next_task, int thread) {
    if (next_task >= 0) return panel_at(job->matrix, next_task * job->panels_per_task);
    if (!job->following) return (Panel){0};
    return panel_at(job->following, pool_share_start(job->pool, thread, num_panels(job->following)));
}

static void multiply_panel(float *to, size_t stride, const Product *job, int index, Panel coming) {
    const Matrix *matrix = job->matrix;
    Tile tile = {panel_at(matrix, index), coming, job->rows, num_groups(matrix), job->num_rows};
    for (size_t i = 0; coming.head && i < sizeof *coming.head; i += CACHE_LINE) prefetch((char *)coming.head + i);
    int planes_per_tile = divide_up(coming.num_planes, divide_up(job->num_rows, TILE_ROWS));
    int count = matrix->num_outputs - index * panel_outputs(matrix), gated = matrix->gated;
    for (int left = job->num_rows, height; left; left -= height, tile.rows += height, to += height * stride) {
        height = left >= 2 * TILE_ROWS ? TILE_ROWS : even_part(left, TILE_ROWS);
        if (job->panels_per_task == 1)
            for (int r = 0; r < height; r++) prefetch(to + r * stride), prefetch(to + r * stride + LANES);
        tile.coming.num_planes = smaller(planes_per_tile, coming.num_planes);
        Floats results[TILE_ROWS][2];
        multiply_any_tile(results, &tile, height, matrix->bits);
        coming.num_planes -= tile.coming.num_planes;
        if (coming.num_planes) tile.coming.cells += planes_per_tile * coming.plane_bytes;
        // The common cases are spelled out so that the compiler drops their branches.
        if (count < PANEL) store_tile(to, stride, count, results, height, gated, job->epilogue);
        else if (job->epilogue == STORE) store_tile(to, stride, PANEL, results, height, 0, STORE);
        else if (job->epilogue == ADD) store_tile(to, stride, PANEL, results, height, 0, ADD);
        else store_tile(to, stride, PANEL, results, height, gated, job->epilogue);
    }
}

static void write_panel(const void *argument, int index, int next, int thread) {
    const Product *job = argument;
    float *to = (float *)job->to + index * panel_outputs(job->matrix);
    multiply_panel(to, job->matrix->num_outputs, job, index, panel_after(job, next, thread));
}

void multiply(Pool *pool, float *to, const void *rows, int num_rows, const Matrix *matrix, Epilogue epilogue,
              const Matrix *following) {
    Product job = {pool, to, 1, rows, num_rows, matrix, epilogue, following};
    pool_run(pool, write_panel, &job, num_panels(matrix));
}

static void write_group(const void *argument, int group, int next, int thread) {
    const Product *job = argument;
    const Matrix *matrix = job->matrix;
    _Alignas(CACHE_LINE) float outputs[MAX_ROWS * GROUP];
    int first = group * job->panels_per_task, end = smaller(first + job->panels_per_task, num_panels(matrix));
    for (int i = first; i < end; i++) {
        Panel coming = i + 1 < end ? panel_at(matrix, i + 1) : panel_after(job, next, thread);
        multiply_panel(outputs + (i - first) * panel_outputs(matrix), GROUP, job, i, coming);
    }
    Rounded *to = (Rounded *)job->to + group * job->num_rows;
    round_group(to, outputs, GROUP, job->num_rows, matrix->num_outputs - group * GROUP);
}

void multiply_and_prepare(Pool *pool, void *to, const void *rows, int num_rows, const Matrix *matrix,
                          Epilogue activation, const Matrix *second) {
    Product job = {pool, to, GROUP / panel_outputs(matrix), rows, num_rows, matrix, activation, second};
    pool_run(pool, write_group, &job, divide_up(matrix->num_outputs, GROUP));
}
