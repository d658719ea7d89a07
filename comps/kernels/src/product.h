// The product of prepared rows and a packed matrix.
#pragma once

#include "activations.h"

// Writes [num_rows][num_outputs]. Threads that run out of work start to fetch the `following` matrix, if there is one.
void multiply(Pool *pool, float *to, const void *rows, int num_rows, const Matrix *matrix, Epilogue epilogue,
              const Matrix *following);

// The same, but prepared for the `second` matrix while the results are still in the cache.
void multiply_and_prepare(Pool *pool, void *to, const void *rows, int num_rows, const Matrix *matrix,
                          Epilogue activation, const Matrix *second);
