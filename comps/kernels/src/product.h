// The product of rounded rows and a packed matrix.
#pragma once

#include "activations.h"
#include "matrix.h"

// What becomes of a result. An activation of a gated matrix applies to the gate, which then multiplies the value.
typedef enum { STORE, ADD, SILU, GELU, GELU_TANH } Finish;

// Writes [num_rows][num_outputs]. Threads that run out of work start to fetch the `following` matrix, if there is one.
void multiply(Pool *pool, float *to, const Rounded *rows, int num_rows, const Matrix *matrix, Finish finish,
              const Matrix *following);

// The same, but rounded for the next product while the results are still in the cache.
void multiply_and_round(Pool *pool, Rounded *to, const Rounded *rows, int num_rows, const Matrix *matrix,
                        Finish activation, const Matrix *following);
