// Runs a list of operations. Rows pass through it a slice at a time, so scratch memory does not grow with the step.
// Attention over a tile needs all rows, so the slices wait for each other there.
#include <stdlib.h>

#include "attention.h"
#include "product.h"

#define MAX_GAP 5

uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }

struct Scratch {
    Piece pieces[MAX_ROWS];
    void *prepared, *inner;  // rows for a product, and an MLP's activations
    float *slices;
    void *attention;
    size_t attention_bytes;
};

typedef struct {
    Pool *pool;
    const Program *program;
    Scratch *scratch;
    const Step *step;
    int first_row, num_rows, num_pieces;
    int num_skipped;  // rows of the slices' buffers that lie before `first_row`
} Slice;

static void *allocate(size_t count, size_t size) {
    return aligned_alloc(CACHE_LINE, (count * size / CACHE_LINE + 1) * CACHE_LINE);
}

static void widen(size_t *size, size_t needed) {
    if (needed > *size) *size = needed;
}

static const Matrix *first_matrix(const Operation *op) { return op->up ? op->up : op->matrix; }

static Attention attention_of(const Operation *op, int num_rows) {
    const Heads *heads = &op->heads;
    return (Attention){.num_heads = heads->num_heads, .num_kv_heads = heads->num_kv_heads, .head_dim = heads->head_dim,
                       .query_norm = heads->query_norm, .key_norm = heads->key_norm, .epsilon = op->epsilon,
                       .num_rows = num_rows};
}

// A tile's scratch grows with its rows, so only a step tells how much is needed.
static int make_room_for_attention(Scratch *scratch, size_t num_bytes) {
    if (num_bytes <= scratch->attention_bytes) return 1;
    void *larger = allocate(num_bytes, 1);
    if (!larger) return 0;
    free(scratch->attention);
    scratch->attention = larger, scratch->attention_bytes = num_bytes;
    return 1;
}

Scratch *scratch_new(const Pool *pool, Program *program) {
    Scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch) return NULL;
    size_t prepared = 0, inner = 0, slices = 0, attention = 0;
    for (const Operation *op = program->operations; op < program->operations + program->num_operations; op++) {
        if (op->kind == MULTIPLY) widen(&prepared, prepared_row_bytes(first_matrix(op)));
        if (op->up) widen(&inner, prepared_row_bytes(op->matrix));
        if (op->kind != ATTEND) continue;
        Attention job = attention_of(op, MAX_ROWS);
        widen(&attention, past_scratch_bytes(pool, &job));
    }
    Buffer *end = program->buffers + program->num_buffers;
    for (Buffer *buffer = program->buffers; buffer < end; buffer++) slices += buffer->is_whole ? 0 : buffer->width;
    scratch->prepared = allocate(MAX_ROWS, prepared);
    scratch->inner = allocate(MAX_ROWS, inner);
    scratch->slices = allocate(MAX_ROWS * slices, sizeof(float));
    if (!(scratch->prepared && scratch->inner && scratch->slices && make_room_for_attention(scratch, attention))) {
        scratch_free(scratch);
        return NULL;
    }
    float *data = scratch->slices;
    for (Buffer *buffer = program->buffers; buffer < end; buffer++) {
        if (buffer->is_whole) continue;
        buffer->data = data;
        data += (size_t)MAX_ROWS * buffer->width;
    }
    return scratch;
}

void scratch_free(Scratch *scratch) {
    free(scratch->prepared);
    free(scratch->inner);
    free(scratch->slices);
    free(scratch->attention);
    free(scratch);
}

static int all_below(const int32_t *values, int count, int limit) {
    for (int i = 0; i < count; i++)
        if (values[i] < 0 || values[i] >= limit) return 0;
    return 1;
}

static int is_valid(const Program *program, const Step *step) {
    int last = step->num_chunks;
    if (step->row_starts[0] || step->row_starts[last] != step->num_rows) return 0;
    if (step->block_starts[0] || step->block_starts[last] != step->num_block_ids) return 0;
    for (int i = 0; i < last; i++) {
        int64_t num_rows = (int64_t)step->row_starts[i + 1] - step->row_starts[i];
        int64_t room = ((int64_t)step->block_starts[i + 1] - step->block_starts[i]) * BLOCK;
        if (num_rows < 0 || step->num_past[i] < 0 || step->num_past[i] + num_rows > room) return 0;
    }
    return all_below(step->block_ids, step->num_block_ids, program->num_blocks);
}

static int cut_pieces(Piece *pieces, const Step *step, int first_row, int num_rows) {
    int count = 0;
    for (int row = first_row, end = first_row + num_rows, chunk = 0; row < end; row += pieces[count++].num_rows) {
        while (step->row_starts[chunk + 1] <= row) chunk++;
        int position = step->num_past[chunk] + row - step->row_starts[chunk];
        int length = smaller(smaller(step->row_starts[chunk + 1], end) - row, BLOCK - position % BLOCK);
        pieces[count] = (Piece){row - first_row, length, position, step->block_ids + step->block_starts[chunk]};
    }
    return count;
}

static float *rows_of(const Slice *slice, Value value) {
    return value.buffer->data + (size_t)(value.buffer->is_whole ? slice->first_row : slice->num_skipped) * value.width;
}

static void run_norm(const Slice *slice, const Operation *op) {
    float *to = rows_of(slice, op->target) + op->first_column, *from = rows_of(slice, op->source) + op->first_column;
    size_t width = op->source.width;
    for (int i = 0; i < slice->num_rows; i++)
        normalize(to + i * width, from + i * width, op->num_columns, op->norm, op->epsilon);
}

static const Matrix *matrix_after(const Program *program, const Operation *op) {
    while (++op < program->operations + program->num_operations)
        if (op->kind == MULTIPLY) return first_matrix(op);
    return NULL;
}

static void run_product(const Slice *slice, const Operation *op) {
    Pool *pool = slice->pool;
    void *rows = slice->scratch->prepared;
    int count = slice->num_rows;
    prepare_rows(pool, rows, first_matrix(op), rows_of(slice, op->source), count, op->norm, op->epsilon);
    if (op->up) {
        multiply_and_prepare(pool, slice->scratch->inner, rows, count, op->up, op->activation, op->matrix);
        rows = slice->scratch->inner;
    }
    multiply(pool, rows_of(slice, op->target), rows, count, op->matrix, op->epilogue, matrix_after(slice->program, op));
}

static void run_attention(const Slice *slice, const Operation *op) {
    const Program *program = slice->program;
    Attention job = attention_of(op, slice->num_rows);
    size_t first_angle = (size_t)slice->first_row * job.head_dim;
    job.projected = rows_of(slice, op->source), job.attended = rows_of(slice, op->target);
    job.cos = slice->step->cos + first_angle, job.sin = slice->step->sin + first_angle;
    job.pieces = slice->scratch->pieces, job.num_pieces = slice->num_pieces;
    job.pages = program->cache + op->heads.first_byte;
    job.block_stride = program->block_bytes, job.cache_bits = program->cache_bits;
    attend_past(slice->pool, &job, slice->scratch->attention);
}

static int run_tile_attention(const Slice *all, const Operation *op) {
    Attention job = attention_of(op, all->num_rows);
    job.projected = rows_of(all, op->source), job.attended = rows_of(all, op->target);
    if (!make_room_for_attention(all->scratch, tile_scratch_bytes(all->pool, &job))) return 0;
    attend_tile(all->pool, &job, all->scratch->attention);
    return 1;
}

static void run_operations(const Slice *slice, const Operation *first, const Operation *end) {
    for (const Operation *op = first; op < end; op++) {
        if (op->kind == MULTIPLY) run_product(slice, op);
        else if (op->kind == ATTEND) run_attention(slice, op);
        else run_norm(slice, op);
    }
}

// Wanted rows that lie close together go as one run, since each run reads the weights again.
static void run_wanted_rows(const Slice *slice, const Operation *first, const Operation *end) {
    const uint8_t *is_wanted = slice->step->is_wanted + slice->first_row;
    for (int start = 0, stop; start < slice->num_rows; start = stop) {
        stop = start + 1;
        if (!is_wanted[start]) continue;
        for (int row = stop; row < smaller(stop + MAX_GAP, slice->num_rows); row++)
            if (is_wanted[row]) stop = row + 1;
        Slice run = *slice;
        run.first_row += start, run.num_skipped = start, run.num_rows = stop - start;
        run_operations(&run, first, end);
    }
}

// Takes each slice through the operations from `first` up to `end`, none of which is an ATTEND_TILE.
static void run_in_slices(Slice slice, const Operation *first, const Operation *end) {
    // The tail writes to no slice's buffer, where one run's wider rows could overwrite the next run's input.
    const Operation *tail = end;
    while (slice.step->is_wanted && tail > first && tail[-1].kind != ATTEND && tail[-1].target.buffer->is_whole) tail--;
    for (; slice.first_row < slice.step->num_rows; slice.first_row += slice.num_rows) {
        slice.num_rows = even_part(slice.step->num_rows - slice.first_row, MAX_ROWS);
        if (slice.program->block_bytes)
            slice.num_pieces = cut_pieces(slice.scratch->pieces, slice.step, slice.first_row, slice.num_rows);
        run_operations(&slice, first, tail);
        if (tail < end) run_wanted_rows(&slice, tail, end);
    }
}

int program_run(Pool *pool, const Program *program, Scratch *scratch, const Step *step) {
    if (program->block_bytes && !is_valid(program, step)) return 0;
    Slice all = {pool, program, scratch, step, 0, step->num_rows};
    const Operation *first = program->operations, *end = first + program->num_operations;
    for (const Operation *op = first; op < end; op++) {
        if (op->kind != ATTEND_TILE) continue;
        run_in_slices(all, first, op);
        if (!run_tile_attention(&all, op)) {
            pool_rest(pool);
            return -1;
        }
        first = op + 1;
    }
    run_in_slices(all, first, end);
    if (!step->is_followed) pool_rest(pool);
    return 1;
}
