// Runs a list of operations. Rows pass through it a slice at a time, so scratch memory does not grow with the step.
// Attention over a tile needs all rows, so the slices wait for each other there.
#include <stdlib.h>
#include <string.h>

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"

#define MIXTURE_ROWS 1024      // each slice reads nearly all experts, and gives each only a few of its rows
#define KEPT_BYTES (64 << 20)  // one huge tile's scratch must not stay for good

uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }

typedef struct {
    Pool *pool;
    const Program *program;
    const Step *step;
    int usual_rows, first_row, num_rows, num_pieces, num_stretches;
    int32_t *step_rows;
    Piece *pieces;
    Stretch *stretches;
    void *scratch;  // for one operation at a time
} Slice;

static const Operation *end_of(const Program *program) { return program->operations + program->num_operations; }

static float *rows_of(const Slice *slice, Value value) {
    if (!value.buffer) return NULL;
    return value.buffer->data + (value.buffer->is_whole ? (size_t)slice->first_row * value.width : 0);
}

static Attention attention_of(const Slice *slice, const Operation *op, int num_rows) {
    return (Attention){op->heads, op->epsilon, num_rows, .step = slice->step};
}

static size_t operation_scratch_bytes(const Slice *slice, const Operation *op, int num_rows) {
    if (op->kind == MIX) return mixture_scratch_bytes(slice->pool, op, num_rows);
    if (op->kind == MULTIPLY)
        return linear_scratch_bytes(slice->pool, op, slice->step->adapters ? slice->program->num_adapters : 0);
    if (op->kind != ATTEND && op->kind != ATTEND_TILE) return 0;
    Attention job = attention_of(slice, op, op->kind == ATTEND ? num_rows : slice->step->num_rows);
    return (op->kind == ATTEND ? past_scratch_bytes : tile_scratch_bytes)(slice->pool, &job);
}

// Gives the slice its tables, and the slices' buffers their data. Returns the end, where an operation's scratch starts.
static uintptr_t lay_out(Slice *slice, size_t num_rows, uintptr_t scratch) {
    const Program *program = slice->program;
    slice->step_rows = take(&scratch, num_rows * sizeof(int32_t));
    slice->pieces = take(&scratch, num_rows * sizeof(Piece));
    slice->stretches = take(&scratch, num_rows * sizeof(Stretch));
    for (Buffer *buffer = program->buffers; buffer < program->buffers + program->num_buffers; buffer++)
        if (!buffer->is_whole) buffer->data = take(&scratch, num_rows * buffer->width * sizeof(float));
    return scratch;
}

// There is always room for a usual slice, so that the scratch seldom changes. What is not touched costs nothing.
static int make_room(Slice *slice, Scratch *scratch) {
    int num_rows = slice->usual_rows;
    for (int first = 0, end; first < slice->step->num_rows; first = end) {
        end = slice_end(slice->step, first, slice->usual_rows);
        num_rows = larger(num_rows, end - first);
    }
    uintptr_t start = lay_out(slice, num_rows, 0), size = start;
    for (const Operation *op = slice->program->operations; op < end_of(slice->program); op++) {
        uintptr_t end = start;
        take(&end, operation_scratch_bytes(slice, op, num_rows));
        if (end > size) size = end;
    }
    if (size > scratch->num_bytes || (scratch->num_bytes > KEPT_BYTES && scratch->num_bytes > 4 * size)) {
        scratch_free(scratch);
        if (!(scratch->data = aligned_alloc(CACHE_LINE, size))) return 0;
        scratch->num_bytes = size;
    }
    slice->scratch = (void *)lay_out(slice, num_rows, (uintptr_t)scratch->data);
    return 1;
}

void scratch_free(Scratch *scratch) {
    free(scratch->data);
    *scratch = (Scratch){0};
}

// Which experts will be read is not known yet.
static const Matrix *matrix_after(const Program *program, const Operation *op) {
    while (++op < end_of(program) && op->kind != MIX)
        if (op->kind == MULTIPLY) return first_matrix(op);
    return NULL;
}

static void run_attention(const Slice *slice, const Operands *operands) {
    const Heads *heads = &operands->op->heads;
    Attention job = attention_of(slice, operands->op, slice->num_rows);
    job.projected = operands->source, job.attended = operands->target;
    if (operands->op->kind == ATTEND_TILE) {
        attend_tile(slice->pool, &job, slice->scratch);
        return;
    }
    const Store *store = &slice->program->stores[heads->window ? WINDOW_BLOCKS : BLOCKS];
    job.pieces = slice->pieces, job.num_pieces = slice->num_pieces, job.cache_bits = slice->program->cache_bits;
    job.block_ids = heads->window ? slice->step->window_block_ids : slice->step->block_ids;
    job.visible_ends = heads->is_two_way ? slice->step->visible_ends : NULL;
    job.pages = store->data + heads->first_byte, job.block_stride = store->unit_bytes;
    attend_past(slice->pool, &job, slice->scratch);
}

static void run_operation(const Slice *slice, const Operation *op) {
    const Program *program = slice->program;
    const Store *states = &program->stores[STATES];
    Operands job = {op, rows_of(slice, op->source), rows_of(slice, op->other), rows_of(slice, op->target),
                    slice->num_rows, slice->step, slice->step_rows};
    if (op->kind < MULTIPLY) change_rows(slice->pool, &job);
    else if (op->kind == MULTIPLY) run_linear(slice->pool, &job, matrix_after(program, op), slice->scratch);
    else if (op->kind == MIX) mix_experts(slice->pool, &job, matrix_after(program, op), slice->scratch);
    else if (op->kind == RECUR) recur(slice->pool, &job, states, slice->stretches, slice->num_stretches);
    else run_attention(slice, &job);
}

static void run_operations(Slice *slice, const Operation *first, const Operation *end) {
    if (slice->step->block_starts)
        slice->num_pieces = cut_pieces(slice->pieces, slice->step, slice->step_rows, slice->num_rows);
    for (const Operation *op = first; op < end; op++) run_operation(slice, op);
}

static void move_row(const Slice *slice, Value value, size_t to, size_t from) {
    float *rows = rows_of(slice, value);
    if (to != from) memcpy(rows + to * value.width, rows + from * value.width, value.width * sizeof *rows);
}

// The wanted rows close ranks, so that the tail's weights are read once for all of them.
static void run_tail(Slice slice) {
    const Program *program = slice.program;
    int count = 0;
    for (int row = 0; row < slice.num_rows; row++) {
        if (!slice.step->is_wanted[slice.first_row + row]) continue;
        for (int i = 0; i < program->num_carried; i++) move_row(&slice, program->carried[i], count, row);
        slice.step_rows[count++] = slice.first_row + row;
    }
    slice.num_rows = count;
    if (count) run_operations(&slice, program->operations + program->first_of_tail, end_of(program));
    while (count--) move_row(&slice, program->result, slice.step_rows[count] - slice.first_row, count);
}

// Takes each slice through the operations from `first` up to `end`, none of which is an ATTEND_TILE.
static void run_in_slices(Slice slice, const Operation *first, const Operation *end) {
    const Step *step = slice.step;
    const Operation *tail = slice.program->operations + slice.program->first_of_tail;
    int has_tail = step->is_wanted && tail < end;
    for (; slice.first_row < step->num_rows; slice.first_row += slice.num_rows) {
        slice.num_rows = slice_end(step, slice.first_row, slice.usual_rows) - slice.first_row;
        for (int row = 0; row < slice.num_rows; row++) slice.step_rows[row] = slice.first_row + row;
        if (step->states_in)
            slice.num_stretches = cut_stretches(slice.stretches, step, slice.first_row, slice.num_rows);
        run_operations(&slice, first, has_tail ? tail : end);
        if (has_tail) run_tail(slice);
    }
}

int program_run(Pool *pool, const Program *program, Scratch *scratch, const Step *step) {
    if (!step_is_valid(program, step)) return 0;
    Slice all = {pool, program, step, MAX_ROWS, 0, step->num_rows};
    const Operation *first = program->operations, *end = end_of(program);
    for (const Operation *op = first; op < end; op++)
        if (op->kind == MIX) all.usual_rows = MIXTURE_ROWS;
    if (!make_room(&all, scratch)) return -1;
    for (const Operation *op = first; op < end; op++) {
        if (op->kind != ATTEND_TILE) continue;
        run_in_slices(all, first, op);
        run_operation(&all, op);
        first = op + 1;
    }
    run_in_slices(all, first, end);
    if (!step->is_followed) pool_rest(pool);
    return 1;
}
