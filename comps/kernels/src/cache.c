// From a layer's projections to its queries, and to the keys and values in its cache.
#include <math.h>
#include <string.h>

#include "attention.h"

#define LARGEST_HALF 65504.0f

// Applies the norm and rope to one head. `to` may be `head`.
static void place_head(float *to, float *head, const Attention *job, int row, Norm norm, float gain) {
    if (norm.weight) normalize(head, head, job->head_dim, norm, job->epsilon);
    const float *cos = job->cos + (size_t)row * job->head_dim, *sin = job->sin + (size_t)row * job->head_dim;
    int half = job->head_dim / 2;
    for (int i = 0; i < half; i += LANES) {
        int count = half - i;
        Floats low = load_some(head + i, count) * gain, high = load_some(head + half + i, count) * gain;
        store_some(to + i, low * load_some(cos + i, count) - high * load_some(sin + i, count), count);
        store_some(to + half + i, high * load_some(cos + half + i, count) + low * load_some(sin + half + i, count),
                   count);
    }
}

INLINE void write_halves(uint16_t *to, int stride, const float *from, int count) {
    for (int i = 0; i < count; i += LANES) {
        uint16_t halves[LANES];
        Floats x = load_some(from + i, count - i);
        store_halves(halves, minimum(splat(LARGEST_HALF), maximum(splat(-LARGEST_HALF), x)));
        if (count - i >= LANES) {
            UNROLLED for (int lane = 0; lane < LANES; lane++) to[(i + lane) * stride] = halves[lane];
        } else {
            for (int lane = 0; lane < count - i; lane++) to[(i + lane) * stride] = halves[lane];
        }
    }
}

static uint16_t *written_page(const Attention *job, int task) {
    const Piece *piece = &job->pieces[task / job->num_kv_heads];
    return page_at(job, piece, piece->position / BLOCK, task % job->num_kv_heads);
}

static void fill_page(const void *argument, int index, int next, int thread) {
    const Attention *job = argument;
    const Piece *piece = &job->pieces[index / job->num_kv_heads];
    int kv_head = index % job->num_kv_heads, dim = job->head_dim, sharing = heads_per_kv_head(job);
    if (next >= 0) {
        const uint16_t *keys = written_page(job, next);
        for (int i = 0; i < dim; i++) prefetch(keys + i * BLOCK);
    }
    uint16_t *page = written_page(job, index);
    for (int i = 0; i < piece->num_rows; i++) {
        int row = piece->row + i, slot = (piece->position + i) % BLOCK;
        float *heads = job->projected + (size_t)row * (job->num_heads + 2 * job->num_kv_heads) * dim;
        float *queries = queries_at(job, row, kv_head), *key = heads + (job->num_heads + kv_head) * dim;
        for (int h = 0; h < sharing; h++)
            place_head(queries + h * dim, heads + (kv_head * sharing + h) * dim, job, row, job->query_norm,
                       1 / sqrtf(dim));
        place_head(key, key, job, row, job->key_norm, 1);
        write_halves(page + slot, BLOCK, key, dim);
        write_halves(page + (BLOCK + slot) * dim, 1, key + job->num_kv_heads * dim, dim);
    }
}

void fill_cache(Pool *pool, const Attention *job) {
    pool_run(pool, fill_page, job, job->num_pieces * job->num_kv_heads);
}
