// A step through a range of decoder layers. structs.py declares the same structures for Python.
#pragma once

#include "attention.h"
#include "product.h"

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix qkv, out, up, down;
} Layer;

typedef struct {
    int32_t num_layers, hidden_size, num_heads, num_kv_heads, head_dim;
    Finish activation;
    float epsilon;
    int32_t num_blocks;
    uint16_t *cache;
    const Layer *layers;
    Norm final_norm;
    Matrix head;  // without data, except on the last stage
} Decoder;

// The fields are those of backends/base.py's Batch.
typedef struct {
    int32_t num_rows, num_chunks, num_block_ids, num_logit_rows, num_state_rows;
    const float *cos, *sin;
    const int32_t *num_past, *row_starts, *block_ids, *block_starts, *logit_rows, *state_rows;
    float *hidden;  // the input, which becomes the output
    float *logits, *states;
} Step;

typedef struct Scratch Scratch;

// For steps of any size, with this decoder and this pool. NULL if memory ran out.
EXPORT Scratch *scratch_new(const Pool *pool, const Decoder *decoder);
EXPORT void scratch_free(Scratch *scratch);

// Gives 0, and changes nothing, if the step names a row or a block that does not exist.
EXPORT int decoder_step(Pool *pool, const Decoder *decoder, Scratch *scratch, const Step *step);
