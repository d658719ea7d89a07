#include "linear.h"

typedef struct {
    void *prepared, *inner;  // for the first matrix, and in an MLP for the second
    float *activated;        // between an MLP's products, where adapters or an order of inputs need that
    void *for_shrinking;
} Room;

// Returns the end.
static uintptr_t lay_out(Room *room, const Operation *op, int has_adapters, uintptr_t scratch) {
    int is_apart = op->up && (op->matrix->is_reordered || (has_adapters && (op->up_low_ranks || op->low_ranks)));
    room->prepared = take(&scratch, MAX_ROWS * prepared_row_bytes(first_matrix(op)));
    room->inner = take(&scratch, op->up ? MAX_ROWS * prepared_row_bytes(op->matrix) : 0);
    room->activated = take(&scratch, is_apart ? sizeof(float) * MAX_ROWS * op->up->num_outputs : 0);
    room->for_shrinking = (void *)scratch;
    return scratch;
}

size_t linear_scratch_bytes(const Pool *pool, const Operation *op, int num_adapters) {
    size_t last = shrink_scratch_bytes(pool, op->low_ranks, num_adapters, op->matrix->num_inputs);
    size_t up = shrink_scratch_bytes(pool, op->up_low_ranks, num_adapters, op->source.width);
    return lay_out(&(Room){0}, op, num_adapters, 0) + (up > last ? up : last);
}

// Prepares rows for a matrix. Gives `shrunk` with its values if it has crews, and else NULL.
static const Shrunk *prepare(Pool *pool, void *to, const Matrix *matrix, const float *from, int num_rows, Norm norm,
                             float epsilon, Shrunk *shrunk, const Room *room) {
    prepare_rows(pool, to, matrix, from, num_rows, norm, epsilon);
    if (!shrunk->num_crews) return NULL;
    shrink(pool, shrunk, from, matrix->num_inputs, norm, epsilon, room->for_shrinking);
    return shrunk;
}

// At most MAX_ROWS, from `row` on. An MLP is one pass where it can be. Two give the same results.
static void run_rows(Pool *pool, const Operands *job, int row, int count, const Matrix *following, const Room *room) {
    const Operation *op = job->op;
    const int32_t *adapters = job->step->adapters, *step_rows = job->step_rows + row;
    Shrunk of_up, of_matrix;
    form_crews(&of_up, op->up_low_ranks, adapters, step_rows, count);
    form_crews(&of_matrix, op->low_ranks, adapters, step_rows, count);
    const Shrunk *shrunk = prepare(pool, room->prepared, first_matrix(op), job->source + (size_t)row * op->source.width,
                                   count, op->norm, op->epsilon, op->up ? &of_up : &of_matrix, room);
    if (op->up && (op->matrix->is_reordered || of_up.num_crews || of_matrix.num_crews)) {
        multiply(pool, room->activated, op->up->num_outputs, room->prepared, count, op->up, op->activation, op->matrix,
                 shrunk);
        shrunk = prepare(pool, room->inner, op->matrix, room->activated, count, (Norm){0}, 0, &of_matrix, room);
    } else if (op->up) {
        multiply_and_prepare(pool, room->inner, room->prepared, count, op->up, op->activation, op->matrix);
    }
    multiply(pool, job->target + (size_t)row * op->target.width + op->first_column, op->target.width,
             op->up ? room->inner : room->prepared, count, op->matrix, op->epilogue, following, shrunk);
}

void run_linear(Pool *pool, const Operands *job, const Matrix *following, void *scratch) {
    Room room;
    lay_out(&room, job->op, job->step->adapters != NULL, (uintptr_t)scratch);
    for (int row = 0, count; row < job->num_rows; row += count) {
        count = even_part(job->num_rows - row, MAX_ROWS);
        run_rows(pool, job, row, count, row + count < job->num_rows ? first_matrix(job->op) : following, &room);
    }
}
