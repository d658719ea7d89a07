// What LoRA adapters add to a product: b (a x), in floats, for each row by its own adapter.
#pragma once

#include "activations.h"

// The rows of a product that have the same adapter.
typedef struct {
    const LowRank *low_rank;
    int first, count;  // in `rows`
} Crew;

// a x of those rows whose adapter changes the product.
typedef struct {
    int num_crews, rows[MAX_ROWS];
    Crew crews[MAX_ROWS];
    float *values;  // for each of `rows`, its terms' side by side
    int stride;
} Shrunk;

// Sorts rows into crews by the step's `adapters`, which index `low_ranks`. If either is NULL there are none.
void form_crews(Shrunk *shrunk, const LowRank *low_ranks, const int32_t *adapters, const int32_t *step_rows, int count);

size_t shrink_scratch_bytes(const Pool *pool, const LowRank *low_ranks, int num_adapters, int num_inputs);

// Gives the crews their values, which lie in the scratch. A norm that has weights is applied first.
void shrink(Pool *pool, Shrunk *shrunk, const float *from, int num_inputs, Norm norm, float epsilon, void *scratch);

// What each row adds to one panel of the matrix's results. The factors of the `next`, unless that is -1, are fetched.
void expand(Floats to[][2], int num_rows, const Shrunk *shrunk, const Matrix *matrix, int panel, int next);
