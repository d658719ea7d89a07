// A step's rows pass through all layers a slice at a time, so scratch memory does not grow with the step.
#include <stdlib.h>

#include "attention.h"
#include "product.h"

uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }

struct Scratch {
    Piece pieces[MAX_ROWS];
    void *rounded, *inner;  // the latter for the MLP's activations
    float *heads;              // a layer's queries, keys and values, and then the result of attention
    float *queries, *per_thread, *shared;
};

static void *allocate(size_t count, size_t size) {
    return aligned_alloc(CACHE_LINE, (count * size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
}

Scratch *scratch_new(const Pool *pool, const Decoder *decoder) {
    Scratch *scratch = malloc(sizeof *scratch);
    if (!scratch) return NULL;
    const Layer *layer = decoder->layers;
    const Matrix *widest = layer->out.num_inputs > decoder->hidden_size ? &layer->out : &layer->qkv;
    size_t per_thread = attention_thread_floats(decoder->num_heads / decoder->num_kv_heads, decoder->head_dim);
    scratch->rounded = allocate(MAX_ROWS, prepared_row_bytes(widest));
    scratch->inner = allocate(MAX_ROWS, prepared_row_bytes(&layer->down));
    scratch->heads = allocate((size_t)MAX_ROWS * layer->qkv.num_outputs, sizeof(float));
    scratch->queries = allocate((size_t)MAX_ROWS * layer->out.num_inputs, sizeof(float));
    scratch->per_thread = allocate(pool_size(pool) * per_thread, sizeof(float));
    scratch->shared = allocate(MAX_SHARED_FLOATS, sizeof(float));
    if (scratch->rounded && scratch->inner && scratch->heads && scratch->queries && scratch->per_thread &&
        scratch->shared)
        return scratch;
    scratch_free(scratch);
    return NULL;
}

void scratch_free(Scratch *scratch) {
    free(scratch->rounded);
    free(scratch->inner);
    free(scratch->heads);
    free(scratch->queries);
    free(scratch->per_thread);
    free(scratch->shared);
    free(scratch);
}

static int all_below(const int32_t *values, int count, int limit) {
    for (int i = 0; i < count; i++)
        if (values[i] < 0 || values[i] >= limit) return 0;
    return 1;
}

static int is_valid(const Decoder *decoder, const Step *step) {
    int last = step->num_chunks;
    if (step->row_starts[0] || step->row_starts[last] != step->num_rows) return 0;
    if (step->block_starts[0] || step->block_starts[last] != step->num_block_ids) return 0;
    for (int i = 0; i < last; i++) {
        int64_t num_rows = (int64_t)step->row_starts[i + 1] - step->row_starts[i];
        int64_t room = ((int64_t)step->block_starts[i + 1] - step->block_starts[i]) * BLOCK;
        if (num_rows < 0 || step->num_past[i] < 0 || step->num_past[i] + num_rows > room) return 0;
    }
    return all_below(step->block_ids, step->num_block_ids, decoder->num_blocks) &&
           all_below(step->logit_rows, step->num_logit_rows, step->num_rows) &&
           all_below(step->state_rows, step->num_state_rows, step->num_rows);
}

static int cut_pieces(Piece *pieces, const Step *step, int first_row, int num_rows) {
    int count = 0;
    for (int row = first_row, end = first_row + num_rows, chunk = 0; row < end; row += pieces[count++].num_rows) {
        while (step->row_starts[chunk + 1] <= row) chunk++;
        int position = step->num_past[chunk] + row - step->row_starts[chunk];
        int length = smaller(smaller(step->row_starts[chunk + 1], end) - row, PIECE_ROWS - position % PIECE_ROWS);
        pieces[count] = (Piece){row - first_row, length, position, step->block_ids + step->block_starts[chunk]};
    }
    return count;
}

static void run_layers(Pool *pool, const Decoder *decoder, Scratch *scratch, const Step *step, int first_row,
                       int rows) {
    int width = decoder->hidden_size, dim = decoder->head_dim;
    size_t layer_stride = (size_t)decoder->num_kv_heads * page_values(dim);
    float *hidden = step->hidden + (size_t)first_row * width, *heads = scratch->heads;
    void *rounded = scratch->rounded;
    Attention attention = {
        .num_heads = decoder->num_heads, .num_kv_heads = decoder->num_kv_heads, .head_dim = dim,
        .block_stride = decoder->num_layers * layer_stride, .epsilon = decoder->epsilon,
        .pieces = scratch->pieces, .num_pieces = cut_pieces(scratch->pieces, step, first_row, rows), .num_rows = rows,
        .cos = step->cos + (size_t)first_row * dim, .sin = step->sin + (size_t)first_row * dim,
        .projected = heads, .attended = heads,
        .queries = scratch->queries, .thread_scratch = scratch->per_thread, .shared_scratch = scratch->shared,
    };
    for (int i = 0; i < decoder->num_layers; i++) {
        const Layer *layer = &decoder->layers[i];
        attention.pages = decoder->cache + i * layer_stride;
        attention.query_norm = layer->query_norm;
        attention.key_norm = layer->key_norm;

        prepare_rows(pool, rounded, &layer->qkv, hidden, NULL, rows, layer->attention_norm, decoder->epsilon);
        multiply(pool, heads, rounded, rows, &layer->qkv, STORE, &layer->out);
        fill_cache(pool, &attention);
        attend(pool, &attention);
        prepare_rows(pool, rounded, &layer->out, heads, NULL, rows, (Norm){0}, 0);
        multiply(pool, hidden, rounded, rows, &layer->out, ADD, &layer->up);

        prepare_rows(pool, rounded, &layer->up, hidden, NULL, rows, layer->mlp_norm, decoder->epsilon);
        multiply_and_prepare(pool, scratch->inner, rounded, rows, &layer->up, decoder->activation, &layer->down);
        const Matrix *following = i + 1 < decoder->num_layers ? &layer[1].qkv : NULL;
        multiply(pool, hidden, scratch->inner, rows, &layer->down, ADD, following);
    }
}

static void run_head(Pool *pool, const Decoder *decoder, Scratch *scratch, const Step *step) {
    size_t width = decoder->hidden_size, vocabulary = decoder->head.num_outputs;
    for (int row = 0, count; row < step->num_logit_rows; row += count) {
        count = even_part(step->num_logit_rows - row, MAX_ROWS);
        prepare_rows(pool, scratch->rounded, &decoder->head, step->hidden, step->logit_rows + row, count,
                     decoder->final_norm,
                   decoder->epsilon);
        multiply(pool, step->logits + row * vocabulary, scratch->rounded, count, &decoder->head, STORE, NULL);
    }
    for (int i = 0; i < step->num_state_rows; i++)
        normalize(step->states + i * width, step->hidden + step->state_rows[i] * width, width, decoder->final_norm,
                  decoder->epsilon);
}

int decoder_step(Pool *pool, const Decoder *decoder, Scratch *scratch, const Step *step) {
    if (!is_valid(decoder, step)) return 0;
    for (int row = 0, count; row < step->num_rows; row += count) {
        count = even_part(step->num_rows - row, MAX_ROWS);
        run_layers(pool, decoder, scratch, step, row, count);
    }
    if (decoder->head.data) run_head(pool, decoder, scratch, step);
    pool_rest(pool);
    return 1;
}
