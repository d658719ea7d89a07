#include "step.h"

#include "simd.h"

#define MAX_POSITION (1 << 30)  // so that rounding one up cannot overflow

static int all_within(const int32_t *values, int count, int least, int limit) {
    for (int i = 0; values && i < count; i++)
        if (values[i] < least || values[i] >= limit) return 0;
    return 1;
}

static int are_starts(const int32_t *starts, int count, int end) {
    for (int i = 0; i < count; i++)
        if (starts[i] > starts[i + 1]) return 0;
    return !starts[0] && starts[count] == end;
}

static int chunk_is_valid(const Step *step, int chunk) {
    int first = step->row_starts[chunk], num_rows = step->row_starts[chunk + 1] - first, past = step->num_past[chunk];
    if (past < 0 || past > MAX_POSITION - num_rows) return 0;
    int end = past + num_rows;
    const int32_t *starts = step->block_starts;
    if (starts && divide_up(end, BLOCK) > starts[chunk + 1] - starts[chunk]) return 0;
    for (int i = 0, least = 0; step->visible_ends && i < num_rows; least = step->visible_ends[first + i++])
        if (!all_within(step->visible_ends + first + i, 1, larger(least, past + i + 1), end + 1)) return 0;
    return !step->num_lasting || all_within(step->num_lasting + chunk, 1, 1, num_rows + 1);
}

int step_is_valid(const Program *program, const Step *step) {
    const Store *stores = program->stores;
    if (step->row_starts && !are_starts(step->row_starts, step->num_chunks, step->num_rows)) return 0;
    if (step->block_starts && !are_starts(step->block_starts, step->num_chunks, step->num_block_ids)) return 0;
    for (int chunk = 0; step->num_past && chunk < step->num_chunks; chunk++)
        if (!chunk_is_valid(step, chunk)) return 0;
    return all_within(step->adapters, step->num_rows, -1, program->num_adapters) &&
           all_within(step->block_ids, step->num_block_ids, 0, stores[BLOCKS].num_units) &&
           all_within(step->window_block_ids, step->num_block_ids, 0, stores[WINDOW_BLOCKS].num_units) &&
           all_within(step->states_in, step->num_chunks, -1, stores[STATES].num_units) &&
           all_within(step->states_out, step->num_chunks, 0, stores[STATES].num_units);
}

// It is none before `chunk`.
static int chunk_of(const Step *step, int row, int chunk) {
    while (step->row_starts[chunk + 1] <= row) chunk++;
    return chunk;
}

int slice_end(const Step *step, int first_row, int usual_rows) {
    int end = first_row + even_part(step->num_rows - first_row, usual_rows);
    if (!step->num_past) return end;
    int chunk = chunk_of(step, end - 1, 0), start = step->row_starts[chunk];
    while (step->visible_ends && step->visible_ends[end - 1] - step->num_past[chunk] > end - start) end++;
    return step->num_lasting && end - start > step->num_lasting[chunk] ? step->row_starts[chunk + 1] : end;
}

int cut_pieces(Piece *pieces, const Step *step, const int32_t *step_rows, int num_rows) {
    int count = 0;
    for (int row = 0, chunk = 0; row < num_rows; row++) {
        chunk = chunk_of(step, step_rows[row], chunk);
        int within = step_rows[row] - step->row_starts[chunk], position = step->num_past[chunk] + within;
        if (row && within && position % BLOCK && step_rows[row] == step_rows[row - 1] + 1) pieces[count - 1].num_rows++;
        else pieces[count++] = (Piece){row, 1, step_rows[row], position, step->block_starts[chunk]};
    }
    return count;
}

int cut_stretches(Stretch *stretches, const Step *step, int first_row, int num_rows) {
    int count = 0;
    for (int row = 0, chunk = 0; row < num_rows; row += stretches[count++].num_rows) {
        chunk = chunk_of(step, first_row + row, chunk);
        int done = first_row + row - step->row_starts[chunk];
        int length = smaller(step->row_starts[chunk + 1] - first_row, num_rows) - row;
        stretches[count] = (Stretch){row, length, smaller(step->num_lasting[chunk] - done, length),
                                     (done ? step->states_out : step->states_in)[chunk], step->states_out[chunk]};
    }
    return count;
}
