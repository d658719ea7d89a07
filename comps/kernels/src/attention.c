// Shares attention out among threads. A context's summaries are merged in order, so the result is the same whether one
// thread made them all or several shared them, and whichever other queries read the same pages at the same time.
#include "attention.h"

#include "segment.h"

#define MAX_SHARED_FLOATS (1 << 21)

// A task is one piece's queries for one KV head. One head's tasks follow each other, and so find its pages at hand.
typedef struct {
    const Attention *attention;
    int32_t *queries;
    float *thread_scratch, *shared_scratch;
    int is_causal;
    int num_segments;  // of the longest context
} Work;

// One segment of a task's context. It is empty without a piece.
typedef struct {
    const Piece *piece;
    int kv_head, segment;
} Visit;

INLINE int context_length(const Work *work, const Piece *piece) {
    return work->is_causal ? piece->position + piece->num_rows : work->attention->num_rows;
}

INLINE int num_segments(const Work *work, const Piece *piece) {
    return divide_up(context_length(work, piece), SEGMENT);
}

INLINE int num_queries(const Attention *job, const Piece *piece) { return piece->num_rows * heads_per_kv_head(job); }
INLINE int piece_floats(const Attention *job) { return BLOCK * heads_per_kv_head(job) * summary_floats(job->head_dim); }

static Visit visit_of(const Attention *job, int task, int segment) {
    if (task < 0) return (Visit){0};
    return (Visit){&job->pieces[task % job->num_pieces], task / job->num_pieces, segment};
}

static Segment pages_of(const Work *work, Visit visit) {
    Segment segment = {0};
    int first = visit.segment * SEGMENT_BLOCKS;
    int end = visit.piece ? divide_up(context_length(work, visit.piece), BLOCK) : 0;
    for (int block = first; block < smaller(end, first + SEGMENT_BLOCKS); block++)
        segment.pages[segment.num_pages++] = page_at(work->attention, visit.piece, block, visit.kv_head);
    segment.pages[segment.num_pages] = segment.pages[0];
    return segment;
}

static void summarize_visit(float *summaries, const Work *work, Visit visit, Visit coming) {
    const Attention *job = work->attention;
    int count = num_queries(job, visit.piece), visible = work->is_causal ? visit.piece->position + 1 : job->num_rows;
    Queries queries = {query_at(job, work->queries, visit.kv_head, visit.piece->row, 0), count,
                       visible - visit.segment * SEGMENT, work->is_causal ? heads_per_kv_head(job) : count};
    Segment now = pages_of(work, visit), next = pages_of(work, coming);
    summarize(summaries, queries, &now, &next, job->head_dim, job->cache_bits);
}

static void conclude(const Attention *job, Visit visit, const float *summaries) {
    int dim = job->head_dim, sharing = heads_per_kv_head(job);
    for (int row = visit.piece->row; row < visit.piece->row + visit.piece->num_rows; row++) {
        float *to = job->attended + ((size_t)row * job->num_heads + visit.kv_head * sharing) * dim;
        for (int h = 0; h < sharing; h++, to += dim, summaries += summary_floats(dim)) {
            float gain = 1 / summaries[sum_at(dim)];
            for (int i = 0; i < dim; i += LANES) store_some(to + i, load(summaries + i) * gain, dim - i);
        }
    }
}

static void attend_whole(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Attention *job = work->attention;
    float *merged = work->thread_scratch + 2 * thread * piece_floats(job), *latest = merged + piece_floats(job);
    Visit visit = visit_of(job, index, 0);
    for (int count = num_segments(work, visit.piece); visit.segment < count; visit.segment++) {
        Visit coming = visit.segment + 1 < count ? visit_of(job, index, visit.segment + 1) : visit_of(job, next, 0);
        summarize_visit(visit.segment ? latest : merged, work, visit, coming);
        if (visit.segment) merge(merged, latest, num_queries(job, visit.piece), job->head_dim);
    }
    conclude(job, visit, merged);
}

// The shared scratch is [segments][KV heads][rows][heads of one KV head] summaries.
static float *shared_summaries(const Work *work, Visit visit) {
    const Attention *job = work->attention;
    size_t row = ((size_t)visit.segment * job->num_kv_heads + visit.kv_head) * job->num_rows + visit.piece->row;
    return work->shared_scratch + row * heads_per_kv_head(job) * summary_floats(job->head_dim);
}

static void attend_segment(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    Visit visit = visit_of(work->attention, index / work->num_segments, index % work->num_segments);
    Visit coming = visit_of(work->attention, next < 0 ? -1 : next / work->num_segments, next % work->num_segments);
    if (visit.segment < num_segments(work, visit.piece))
        summarize_visit(shared_summaries(work, visit), work, visit, coming);
}

static void merge_segments(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Attention *job = work->attention;
    Visit visit = visit_of(job, index, 0);
    float *merged = shared_summaries(work, visit);
    while (++visit.segment < num_segments(work, visit.piece))
        merge(merged, shared_summaries(work, visit), num_queries(job, visit.piece), job->head_dim);
    conclude(job, visit, merged);
}

// Hands out whole cache lines of a scratch. From address 0, it measures one.
static void *take(uintptr_t *scratch, size_t num_bytes) {
    uintptr_t start = *scratch;
    *scratch += (num_bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return (void *)start;
}

static Work lay_out(const Pool *pool, const Attention *job, uintptr_t *scratch) {
    Work work = {job};
    work.queries = take(scratch, sizeof(int32_t) * job->num_rows * job->num_heads * query_words(job->head_dim));
    work.thread_scratch = take(scratch, sizeof(float) * 2 * pool_size(pool) * piece_floats(job));
    return work;
}

size_t past_scratch_bytes(const Pool *pool, const Attention *job) {
    uintptr_t size = sizeof(float) * MAX_SHARED_FLOATS;
    lay_out(pool, job, &size);
    return size;
}

void attend_past(Pool *pool, const Attention *job, void *scratch) {
    uintptr_t rest = (uintptr_t)scratch;
    Work work = lay_out(pool, job, &rest);
    work.is_causal = 1, work.shared_scratch = (float *)rest;
    fill_cache(pool, job, work.queries);
    int64_t all_work = 0, largest_task = 0;
    for (const Piece *piece = job->pieces; piece < job->pieces + job->num_pieces; piece++) {
        int64_t size = (int64_t)piece->num_rows * context_length(&work, piece);
        all_work += size * job->num_kv_heads;
        if (size > largest_task) largest_task = size;
        if (num_segments(&work, piece) > work.num_segments) work.num_segments = num_segments(&work, piece);
    }
    int num_tasks = job->num_pieces * job->num_kv_heads;
    int is_uneven = pool_size(pool) > 1 && 4 * pool_size(pool) * largest_task > all_work;
    size_t needed = (size_t)work.num_segments * job->num_rows * job->num_heads * summary_floats(job->head_dim);
    if (is_uneven && work.num_segments > 1 && needed <= MAX_SHARED_FLOATS) {
        pool_run(pool, attend_segment, &work, num_tasks * work.num_segments);
        pool_run(pool, merge_segments, &work, num_tasks);
    } else {
        pool_run(pool, attend_whole, &work, num_tasks);
    }
}

// A tile is a sequence in a cache of its own. This gives the job that cache, and room for pieces and block ids.
static Piece *lay_out_cache(Attention *job, int32_t **block_ids, uintptr_t *scratch) {
    job->num_pieces = divide_up(job->num_rows, BLOCK);
    job->cache_bits = 16;
    job->block_stride = (size_t)job->num_kv_heads * page_bytes(job->head_dim, job->cache_bits);
    job->pages = take(scratch, job->num_pieces * job->block_stride + CACHE_LINE);
    *block_ids = take(scratch, job->num_pieces * sizeof **block_ids);
    return take(scratch, job->num_pieces * sizeof(Piece));
}

size_t tile_scratch_bytes(const Pool *pool, const Attention *tile) {
    Attention job = *tile;
    uintptr_t size = 0;
    lay_out(pool, &job, &size);
    lay_out_cache(&job, &(int32_t *){0}, &size);
    return size;
}

void attend_tile(Pool *pool, const Attention *tile, void *scratch) {
    Attention job = *tile;
    uintptr_t rest = (uintptr_t)scratch;
    Work work = lay_out(pool, &job, &rest);
    int32_t *block_ids;
    Piece *pieces = lay_out_cache(&job, &block_ids, &rest);
    for (int i = 0; i < job.num_pieces; i++) {
        block_ids[i] = i;
        pieces[i] = (Piece){i * BLOCK, smaller(job.num_rows - i * BLOCK, BLOCK), i * BLOCK, block_ids};
    }
    job.pieces = pieces, job.cos = job.sin = NULL;
    fill_cache(pool, &job, work.queries);
    pool_run(pool, attend_whole, &work, job.num_pieces * job.num_kv_heads);
}
