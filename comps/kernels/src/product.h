// The product of prepared rows and a packed matrix.
#pragma once

#include "low_rank.h"

typedef struct {
    const Matrix *matrix;  // NULL for none
    int index;
} Panel;

INLINE int panels_per_group(const Matrix *matrix) { return GROUP / panel_outputs(matrix); }

// Where a thread starts its share of a product.
INLINE Panel first_panel(const Pool *pool, const Matrix *matrix, int thread) {
    return (Panel){matrix, matrix ? pool_share_start(pool, thread, num_panels(matrix)) : 0};
}

// Writes [num_rows][num_outputs], with rows `stride` apart. Threads that run out of work start to fetch the `following`
// matrix, if there is one. With `shrunk`, the adapters' terms are added before the epilogue.
void multiply(Pool *pool, float *to, size_t stride, const void *rows, int num_rows, const Matrix *matrix,
              Epilogue epilogue, const Matrix *following, const Shrunk *shrunk);

// The same, but prepared for the `second` matrix while the results are still in the cache. That is not reordered.
void multiply_and_prepare(Pool *pool, void *to, const void *rows, int num_rows, const Matrix *matrix,
                          Epilogue activation, const Matrix *second);

// One task of each, for a caller that shares out several products at once. The `next` panel is fetched meanwhile.
void multiply_one_panel(float to[][PANEL], const void *rows, int num_rows, Panel panel, Panel next);
void multiply_one_group(float *outputs, const void *rows, int num_rows, const Matrix *matrix, int group,
                        Epilogue activation, Panel next);  // writes [num_rows][GROUP]
