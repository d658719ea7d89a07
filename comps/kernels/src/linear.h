// A MULTIPLY: one product or an MLP's two, with the terms of the rows' adapters.
#pragma once

#include "product.h"
#include "rowwise.h"

INLINE const Matrix *first_matrix(const Operation *op) { return op->up ? op->up : op->matrix; }

// `num_adapters` is 0 if no row has one.
size_t linear_scratch_bytes(const Pool *pool, const Operation *op, int num_adapters);

// Threads that run out of work start to fetch the `following` matrix, if there is one.
void run_linear(Pool *pool, const Operands *job, const Matrix *following, void *scratch);
