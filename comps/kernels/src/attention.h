// Attention in 16-bit integers: over a sequence's past in a paged cache, or among the rows of a picture's tile.
#pragma once

#include "pool.h"

// Rows of one sequence that follow each other within one block.
typedef struct {
    int row, num_rows, position;
    const int32_t *block_ids;
} Piece;

typedef struct {
    int num_heads, num_kv_heads, head_dim, num_rows;
    Norm query_norm, key_norm;  // without weights if the model has none
    float epsilon;
    float *projected;  // [rows][query, key and value heads][head_dim]; it is overwritten
    float *attended;   // the result: [rows][heads][head_dim]; it may be `projected`

    // A tile has none of the rest.
    const float *cos, *sin;  // [rows][head_dim]
    const Piece *pieces;
    int num_pieces, cache_bits;
    uint8_t *pages;       // the layer's first page in block 0. Its KV heads' pages follow each other
    size_t block_stride;  // in bytes
} Attention;

// These read only the job's heads and rows. The scratch serves fewer rows too, and starts on a cache line.
size_t past_scratch_bytes(const Pool *pool, const Attention *job);
size_t tile_scratch_bytes(const Pool *pool, const Attention *job);

// Writes the rows' keys and values to the cache. Each row then sees its sequence up to itself.
void attend_past(Pool *pool, const Attention *job, void *scratch);

// Each row sees all the rows.
void attend_tile(Pool *pool, const Attention *job, void *scratch);
