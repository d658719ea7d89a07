// Rows of activations, rounded for a product with a packed matrix.
#pragma once

#include "pool.h"
#include "rotation.h"

// The most rows that go through a matrix together: enough to hide the reading of weights, few enough to stay in L2.
#define MAX_ROWS 192

// One group of one row. Rounded rows are laid out as [groups][rows].
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset;  // takes away what WEIGHT_ZERO adds to a product with these values
} Rounded;

// `to` may be `from`.
void normalize(float *to, const float *from, int width, Norm norm, float epsilon);

// Rounds one group of each row, of which the first `num_columns` columns exist.
void round_group(Rounded *to, const float *from, size_t stride, int num_rows, int num_columns);

// Row i is row picks[i] of `from`, or without `picks` row i. A norm that has weights is applied first.
void prepare_rows(Pool *pool, void *to, const Matrix *matrix, const float *from, const int32_t *picks, int num_rows,
                  Norm norm, float epsilon);
