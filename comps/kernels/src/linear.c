// Products for callers that keep the rest of their model elsewhere, as the vision towers do.
#include <stdlib.h>

#include "product.h"

int linear(Pool *pool, float *to, const float *from, int num_rows, const Matrix *matrix, Epilogue activation,
           const Matrix *second) {
    char *rows = malloc(MAX_ROWS * (prepared_row_bytes(matrix) + (second ? prepared_row_bytes(second) : 0)));
    if (!rows) return 0;
    char *inner = rows + MAX_ROWS * prepared_row_bytes(matrix);
    size_t num_inputs = matrix->num_inputs, num_outputs = (second ? second : matrix)->num_outputs;
    for (int row = 0, count; row < num_rows; row += count) {
        count = even_part(num_rows - row, MAX_ROWS);
        prepare_rows(pool, rows, matrix, from + row * num_inputs, count, (Norm){0}, 0);
        if (second) {
            multiply_and_prepare(pool, inner, rows, count, matrix, activation, second);
            multiply(pool, to + row * num_outputs, inner, count, second, STORE, matrix);
        } else {
            multiply(pool, to + row * num_outputs, rows, count, matrix, activation, matrix);
        }
    }
    pool_rest(pool);
    free(rows);
    return 1;
}
