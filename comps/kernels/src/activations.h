// Rows of activations, prepared for a product with a packed matrix. They are laid out as [groups][rows].
#pragma once

#include "matrix.h"

// The most rows that go through a matrix together: enough to hide the reading of weights, few enough to stay cached.
#define MAX_ROWS (REGISTERS > 16 ? 192 : 130)

#define NUM_SPANS (GROUP / 4 / SPAN)

// One group of one row is one of these three, or for FLOATS its plain values.
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset;  // takes away what WEIGHT_ZERO adds to a product with these values
#if SHORT_SUMS
    int32_t span_offsets[3 * NUM_SPANS];  // the same for each short sum of the first tier, and then of the second
    uint16_t lengths[NUM_TIERS];          // above their `span_length`
#endif
} RowBytes;

// Stored weights cannot be rotated, so an outlier would set a coarse scale for its whole run. The largest values are
// therefore taken out of the bytes, and multiplied one by one.
typedef struct {
    int32_t word;      // which of the group's holds its column
    int32_t selector;  // a byte of 1 in that column
    int32_t value;     // an int16 on the run's scale, in the half where a product with the selector leaves the weight
} Outlier;

typedef struct {
    float scale;
    int32_t offsets;  // with SHORT_SUMS, take away what `level_zero` adds to each half
    int32_t sums;     // negated, as int16: of the bytes, and then of the outliers
    Outlier outliers[];
} Run;

INLINE int run_outliers(Arithmetic arithmetic) { return arithmetic == NIBBLES ? 2 : 1; }
INLINE size_t run_bytes(Arithmetic arithmetic) { return sizeof(Run) + run_outliers(arithmetic) * sizeof(Outlier); }

typedef struct {
    int8_t values[GROUP];  // in their own order
    uint8_t runs[];
} RowRuns;

typedef struct {
    uint32_t pairs[GROUP / 2];
    float scale;  // for int16
} RowPairs;

INLINE size_t prepared_group_bytes(Arithmetic arithmetic) {
    if (is_nibbles(arithmetic))
        return sizeof(RowRuns) + (arithmetic == NIBBLES ? 1 : GROUP / SHORTEST_RUN) * run_bytes(arithmetic);
    return arithmetic <= BYTES ? sizeof(RowBytes) : arithmetic == FLOATS ? GROUP * sizeof(float) : sizeof(RowPairs);
}

// `to` may be `from`.
void normalize(float *to, const float *from, int width, Norm norm, float epsilon);

// Prepares [num_rows][GROUP] values as that group of the matrix's inputs, among the rows that start at `to`. The matrix
// is not reordered.
void prepare_group(void *to, const Matrix *matrix, int group, const float *from, int num_rows);

// Prepares `from` as one of the rows that start at `to`.
void prepare_row(void *to, const Matrix *matrix, const float *from, int row, int num_rows, Norm norm, float epsilon);

// Prepares [num_rows][num_inputs] values. A norm that has weights is applied first.
void prepare_rows(Pool *pool, void *to, const Matrix *matrix, const float *from, int num_rows, Norm norm,
                  float epsilon);
