// Rows of activations, prepared for a product with a packed matrix. They are laid out as [groups][rows].
#pragma once

#include "matrix.h"

// The most rows that go through a matrix together: enough to hide the reading of weights, few enough to stay cached.
#define MAX_ROWS (REGISTERS > 16 ? 192 : 130)

#define NUM_SPANS (GROUP / 4 / SPAN)

// One group of one row is one of these two, or for FLOATS its plain values.
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset;  // takes away what WEIGHT_ZERO adds to a product with these values
#if SHORT_SUMS
    int32_t span_offsets[3 * NUM_SPANS];  // the same for each short sum of the first tier, and then of the second
    uint16_t lengths[NUM_TIERS];          // above their `span_length`
#endif
} RowBytes;

typedef struct {
    uint32_t pairs[GROUP / 2];
    float scale;  // for int16
} RowPairs;

INLINE size_t prepared_group_bytes(Arithmetic arithmetic) {
    return arithmetic <= BYTES ? sizeof(RowBytes) : arithmetic == FLOATS ? GROUP * sizeof(float) : sizeof(RowPairs);
}

// `to` may be `from`.
void normalize(float *to, const float *from, int width, Norm norm, float epsilon);

// Prepares [num_rows][GROUP] values as that group of the matrix's inputs, among the rows that start at `to`.
void prepare_group(void *to, const Matrix *matrix, int group, const float *from, int num_rows);

// Prepares [num_rows][num_inputs] values. A norm that has weights is applied first.
void prepare_rows(Pool *pool, void *to, const Matrix *matrix, const float *from, int num_rows, Norm norm,
                  float epsilon);
