// A panel is taken a block at a time, and each block is multiplied by all rows, a tile of rows at a time.
#include "product.h"

#include "dots.h"
#include "nonlinear.h"

#define BLOCK_BYTES (REGISTERS > 16 ? 16384 : 8192)  // they stay in L1 while the rows pass
// In cells of nibbles: twice a usual block, for so few rows that no weights are kept turned.
#define LONG_BLOCK (2 * BLOCK_BYTES / (STRIP_BYTES * GROUP / 4))
#define FEW_TILES (REGISTERS > 16 ? 2 : 8)

typedef struct {
    const Pool *pool;
    void *to;  // floats, or prepared rows
    int panels_per_task;
    const uint8_t *rows;
    int num_rows;
    const Matrix *matrix;
    Epilogue epilogue;
    const Matrix *following;
    size_t stride;  // between rows of floats
    const Shrunk *shrunk;
} Product;

// `count` outputs are left in each row.
INLINE void store_tile(float *to, size_t stride, int count, Floats totals[][2], int height, const PanelHead *head,
                       int gated, Epilogue epilogue, Floats terms[][2]) {
    for (int r = 0; r < height; r++, to += stride) {
        Floats x[2];
        UNROLLED for (int i = 0; i < 2; i++)
            x[i] = multiply_add(totals[r][i], load(head->scales + i * LANES), load(head->biases + i * LANES));
        if (terms) x[0] += terms[r][0], x[1] += terms[r][1];
        if (gated) {
            store_some(to, activate(x[0], epilogue) * x[1], count);
            continue;
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            if (epilogue == ADD) x[half] += load_some(to + half * LANES, count - half * LANES);
            else if (epilogue != STORE) x[half] = activate(x[half], epilogue);
            store_some(to + half * LANES, x[half], count - half * LANES);
        }
    }
}

// The common cases are spelled out so that the compiler drops their branches.
static void store_any_tile(float *to, size_t stride, Floats totals[][2], int height, const Product *job, int index,
                           Floats terms[][2]) {
    const PanelHead *head = head_at(job->matrix, index);
    int count = job->matrix->num_outputs - index * panel_outputs(job->matrix), gated = job->matrix->gated;
    if (count < PANEL || terms) store_tile(to, stride, count, totals, height, head, gated, job->epilogue, terms);
    else if (job->epilogue == STORE) store_tile(to, stride, PANEL, totals, height, head, 0, STORE, NULL);
    else if (job->epilogue == ADD) store_tile(to, stride, PANEL, totals, height, head, 0, ADD, NULL);
    else store_tile(to, stride, PANEL, totals, height, head, gated, job->epilogue, NULL);
}

static Block block_at(Panel panel, int group, int num_rows) {
    const Matrix *matrix = panel.matrix;
    if (!matrix) return (Block){0};
    Arithmetic arithmetic = arithmetic_of(matrix);
    int usual = BLOCK_BYTES / STRIP_BYTES / cell_words(arithmetic);
    int limit = is_nibbles(arithmetic) && num_rows < FIRST_ROWS ? LONG_BLOCK : usual;
    int count = even_part(num_groups(matrix) - group, limit);
    const uint8_t *cells = cells_at(matrix, panel.index) + group * part_bytes(matrix);
    return (Block){cells, plane_bytes(matrix), num_planes(matrix), part_bytes(matrix), count};
}

// The panel that a thread will probably read after the last of a task.
static Panel panel_after(const Product *job, int next_task, int thread) {
    if (next_task >= 0) return (Panel){job->matrix, next_task * job->panels_per_task};
    return first_panel(job->pool, job->following, thread);
}

static void multiply_panel(float *to, size_t stride, const Product *job, int index, Panel next) {
    const Matrix *matrix = job->matrix;
    Arithmetic arithmetic = arithmetic_of(matrix);
    Source first_source = source_of(matrix), later_source = first_source == PACKED ? PACKED : TURNED;
    int num_rows = job->num_rows, tallest = tallest_tile(arithmetic, later_source);
    int first_height = smaller(num_rows, FIRST_ROWS), num_tiles = 1 + divide_up(num_rows - first_height, tallest);
    size_t row_bytes = prepared_group_bytes(arithmetic);
    _Alignas(CACHE_LINE) Floats totals[MAX_ROWS][2], terms[MAX_ROWS][2];
    _Alignas(CACHE_LINE) Ints scratch[BLOCK_BYTES / sizeof(Ints)];
    Scaling scalings[LONG_BLOCK * GROUP / SHORTEST_RUN];
    memset(totals, 0, num_rows * sizeof *totals);
    if (job->shrunk) expand(terms, num_rows, job->shrunk, matrix, index, next.matrix == matrix ? next.index : -1);
    for (size_t i = 0; next.matrix && i < sizeof(PanelHead); i += CACHE_LINE)
        prefetch((uint8_t *)head_at(next.matrix, next.index) + i);
    if (next.matrix && !next.matrix->scale_width) prefetch(lengths_at(next.matrix, next.index));
    else if (next.matrix && (next.matrix != matrix || next.index != index + 1))
        for (int i = 0; i < SCALES_AHEAD; i += CACHE_LINE) prefetch(scales_at(next.matrix, next.index) + i);
    Tile tile = {.group_stride = num_rows * row_bytes, .gains = head_at(matrix, index)->gains, .scratch = scratch};
    tile.scalings = scalings, tile.levels = LEVELS[matrix->code];
    tile.run_width = run_width(matrix), tile.has_outliers = matrix->code != ROTATED;
    const uint8_t *scales = scales_at(matrix, index);
    Block coming = block_at((Panel){matrix, index}, 0, num_rows);
    for (int group = 0, is_last = 0; !is_last; group += tile.block.num_groups) {
        tile.block = coming, tile.lengths = lengths_at(matrix, index) + group * NUM_TIERS;
        is_last = group + tile.block.num_groups == num_groups(matrix);
        coming = is_last ? block_at(next, 0, num_rows)
                         : block_at((Panel){matrix, index}, group + tile.block.num_groups, num_rows);
        tile.coming = coming;
        if (has_scales(arithmetic)) unpack_scales(scalings, matrix, scales, group, tile.block.num_groups);
        // With few rows the first tile's own fetching is quicker, as long as it runs on into the next block.
        int runs_on = coming.cells == tile.block.cells + tile.block.num_groups * tile.block.part_bytes;
        int planes_left = num_tiles <= FEW_TILES && runs_on ? 0 : coming.num_planes, share = divide_up(planes_left, num_tiles);
        for (int row = 0, height = first_height; row < num_rows; row += height) {
            if (row) height = num_rows - row >= 2 * tallest ? tallest : even_part(num_rows - row, tallest);
            if (is_last && job->panels_per_task == 1)
                for (int r = row; r < row + height; r++) prefetch(to + r * stride), prefetch(to + r * stride + LANES);
            tile.rows = job->rows + group * tile.group_stride + row * row_bytes;
            tile.coming.num_planes = smaller(share, planes_left);
            multiply_any_tile(totals + row, &tile, height, arithmetic, row ? later_source : first_source);
            if (planes_left -= tile.coming.num_planes) tile.coming.cells += share * coming.plane_bytes;
            if (is_last)
                store_any_tile(to + row * stride, stride, totals + row, height, job, index,
                               job->shrunk ? terms + row : NULL);
        }
    }
}

static void write_panel(const void *argument, int index, int next, int thread) {
    const Product *job = argument;
    float *to = (float *)job->to + index * panel_outputs(job->matrix);
    multiply_panel(to, job->stride, job, index, panel_after(job, next, thread));
}

void multiply(Pool *pool, float *to, size_t stride, const void *rows, int num_rows, const Matrix *matrix,
              Epilogue epilogue, const Matrix *following, const Shrunk *shrunk) {
    Product job = {pool, to, 1, rows, num_rows, matrix, epilogue, following, stride, shrunk};
    pool_run(pool, write_panel, &job, num_panels(matrix));
}

void multiply_one_panel(float to[][PANEL], const void *rows, int num_rows, Panel panel, Panel next) {
    Product job = {.rows = rows, .num_rows = num_rows, .matrix = panel.matrix, .epilogue = STORE};
    multiply_panel(to[0], PANEL, &job, panel.index, next);
}

void multiply_one_group(float *outputs, const void *rows, int num_rows, const Matrix *matrix, int group,
                        Epilogue activation, Panel next) {
    Product job = {.rows = rows, .num_rows = num_rows, .matrix = matrix, .epilogue = activation};
    int first = group * panels_per_group(matrix), end = smaller(first + panels_per_group(matrix), num_panels(matrix));
    for (int i = first; i < end; i++) {
        Panel coming = i + 1 < end ? (Panel){matrix, i + 1} : next;
        multiply_panel(outputs + (i - first) * panel_outputs(matrix), GROUP, &job, i, coming);
    }
}

static void write_group(const void *argument, int group, int next, int thread) {
    const Product *job = argument;
    _Alignas(CACHE_LINE) float outputs[MAX_ROWS * GROUP];
    Panel next_panel = panel_after(job, next, thread);
    multiply_one_group(outputs, job->rows, job->num_rows, job->matrix, group, job->epilogue, next_panel);
    prepare_group(job->to, job->following, group, outputs, job->num_rows);
}

void multiply_and_prepare(Pool *pool, void *to, const void *rows, int num_rows, const Matrix *matrix,
                          Epilogue activation, const Matrix *second) {
    Product job = {pool, to, panels_per_group(matrix), rows, num_rows, matrix, activation, second};
    pool_run(pool, write_group, &job, divide_up(matrix->num_outputs, GROUP));
}
