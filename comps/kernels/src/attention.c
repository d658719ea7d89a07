// A context is cut into segments at fixed positions. Each gives a query a summary: its weighted values, its top score
// and the sum of its weights. Summaries are merged in order, so the result is the same whether one thread made them
// all or several shared them, and whichever other queries read the same pages at the same time.
#include "attention.h"

#include <math.h>
#include <string.h>

#define SEGMENT_BLOCKS 8
#define SEGMENT (SEGMENT_BLOCKS * BLOCK)
#define LINE_HALVES (CACHE_LINE / 2)
#define TILE_QUERIES 6
#define TILE_VECTORS (LANES == 16 ? 4 : 2)

typedef struct {
    const Attention *attention;
    int num_segments;  // of the longest context
} Split;

// One piece's queries for one KV head, and one segment of their context. It is empty without a piece.
typedef struct {
    const Piece *piece;
    int kv_head, segment;
} Visit;

// The keys and values of the coming visit. They are fetched side by side, a line for each line that this one reads.
typedef struct {
    const uint16_t *streams[2 * SEGMENT_BLOCKS + 1];  // one more, since two are taken at once
    int num_streams, length, stream, offset;
} Lookahead;

// to[query][column] += the sum over k of factors[query][k] * halves[k][column]
typedef struct {
    float *to;
    const float *factors;
    const uint16_t *halves;
    Lookahead *ahead;
    int to_stride, factor_stride, half_stride, depth;
    int from_zero;
} Tile;

INLINE int top_at(int head_dim) { return round_up(head_dim, LANES); }
INLINE int sum_at(int head_dim) { return top_at(head_dim) + 1; }
INLINE int summary_floats(int head_dim) { return top_at(head_dim) + LANES; }
INLINE int context_length(const Piece *piece) { return piece->position + piece->num_rows; }
INLINE int num_segments(const Piece *piece) { return divide_up(context_length(piece), SEGMENT); }
INLINE int num_queries(const Attention *job, const Piece *piece) { return piece->num_rows * heads_per_kv_head(job); }

INLINE void add_products(Floats sums[][TILE_VECTORS], const Tile *tile, const uint16_t *halves, int k, const int height,
                         const int width) {
    Floats columns[TILE_VECTORS];
    UNROLLED for (int v = 0; v < width; v++) columns[v] = load_halves(halves + k * tile->half_stride + v * LANES);
    UNROLLED for (int q = 0; q < height; q++) {
        Floats factor = splat(tile->factors[q * tile->factor_stride + k]);
        UNROLLED for (int v = 0; v < width; v++) sums[q][v] = multiply_add(factor, columns[v], sums[q][v]);
    }
}

INLINE void accumulate_fixed(const Tile *tile, int column, const int height, const int width) {
    Floats sums[TILE_QUERIES][TILE_VECTORS];
    float *to = tile->to + column;
    UNROLLED for (int q = 0; q < height; q++)
        UNROLLED for (int v = 0; v < width; v++)
            sums[q][v] = tile->from_zero ? splat(0) : load(to + q * tile->to_stride + v * LANES);
    const uint16_t *halves = tile->halves + column;
    Lookahead *ahead = tile->ahead;
    int k = 0, stream = ahead->stream, offset = ahead->offset;
    for (; k < tile->depth && offset < ahead->length; k++) {
        const int num_lines = divide_up(width * LANES, LINE_HALVES);
        UNROLLED for (int i = 0; i < num_lines; i++) prefetch(ahead->streams[stream + i] + offset);
        if ((stream += num_lines) >= ahead->num_streams) stream = 0, offset += LINE_HALVES;
        add_products(sums, tile, halves, k, height, width);
    }
    ahead->stream = stream, ahead->offset = offset;
    for (; k < tile->depth; k++) add_products(sums, tile, halves, k, height, width);
    UNROLLED for (int q = 0; q < height; q++)
        UNROLLED for (int v = 0; v < width; v++) store(to + q * tile->to_stride + v * LANES, sums[q][v]);
}

// Computes whole vectors, so `to` needs room for them.
INLINE void accumulate_columns(const Tile *tile, const int height, int num_columns) {
    int done = 0, left = divide_up(num_columns, LANES);
    for (; left >= TILE_VECTORS; left -= TILE_VECTORS, done += TILE_VECTORS)
        accumulate_fixed(tile, done * LANES, height, TILE_VECTORS);
    if (left >= 2) accumulate_fixed(tile, done * LANES, height, 2);
    if (left % 2) accumulate_fixed(tile, (done + left - 1) * LANES, height, 1);
}

// Makes the height a constant, so that each case keeps its sums in registers.
static __attribute__((noinline)) void accumulate(const Tile *tile, int height, int num_columns) {
#define CASE(HEIGHT) if (height == HEIGHT) accumulate_columns(tile, HEIGHT, num_columns);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
}

// Turns the first `visible` scores into weights, and the rest up to `length` into zeros, whatever they were.
static void weigh(float *scores, int visible, int length, float *top, float *sum) {
    int whole = visible / LANES * LANES, end = round_up(visible, LANES);
    if (whole < end) {
        Floats last = where_less(lane_numbers(), splat(visible - whole), load(scores + whole), splat(-INFINITY));
        store(scores + whole, last);
    }
    Floats peaks = splat(-INFINITY), sums = splat(0);
    for (int i = 0; i < end; i += LANES) peaks = maximum(peaks, load(scores + i));
    float peak = largest(peaks);
    for (int i = 0; i < end; i += LANES) {
        Floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    for (int i = end; i < length; i += LANES) store(scores + i, splat(0));
    *top = peak;
    *sum = total(sums);
}

// Summarises `height` queries from `first` on.
static void summarize(float *summaries, const Attention *job, Visit visit, int first, int height, Lookahead *ahead) {
    const Piece *piece = visit.piece;
    int dim = job->head_dim, stride = summary_floats(dim), sharing = heads_per_kv_head(job);
    int visible_to_first_row = piece->position + 1 - visit.segment * SEGMENT;
    int length = smaller(visible_to_first_row + (first + height - 1) / sharing, SEGMENT);
    _Alignas(CACHE_LINE) float scores[TILE_QUERIES][SEGMENT];
    const uint16_t *pages[SEGMENT_BLOCKS];
    int num_blocks = divide_up(length, BLOCK);

    Tile keys = {.factors = queries_at(job, piece->row, visit.kv_head) + first * dim, .to_stride = SEGMENT,
                 .factor_stride = dim, .half_stride = BLOCK, .depth = dim, .from_zero = 1, .ahead = ahead};
    for (int b = 0; b < num_blocks; b++) {
        keys.to = scores[0] + b * BLOCK;
        keys.halves = pages[b] = page_at(job, piece, visit.segment * SEGMENT_BLOCKS + b, visit.kv_head);
        accumulate(&keys, height, smaller(length - b * BLOCK, BLOCK));
    }
    for (int q = 0; q < height; q++) {
        int visible = smaller(visible_to_first_row + (first + q) / sharing, SEGMENT);
        weigh(scores[q], visible, length, summaries + q * stride + top_at(dim), summaries + q * stride + sum_at(dim));
    }
    Tile values = {.to = summaries, .to_stride = stride, .factor_stride = SEGMENT, .half_stride = dim,
                   .ahead = ahead};
    for (int b = 0; b < num_blocks; b++) {
        values.factors = scores[0] + b * BLOCK;
        values.halves = pages[b] + BLOCK * dim;
        values.depth = smaller(length - b * BLOCK, BLOCK);
        values.from_zero = b == 0;
        accumulate(&values, height, dim);
    }
}

static Lookahead look_ahead(const Attention *job, Visit coming) {
    Lookahead ahead = {0};
    int first = coming.segment * SEGMENT_BLOCKS;
    int end = coming.piece ? divide_up(context_length(coming.piece), BLOCK) : 0;
    for (int block = first; block < smaller(end, first + SEGMENT_BLOCKS); block++) {
        ahead.length = BLOCK * job->head_dim;
        const uint16_t *page = page_at(job, coming.piece, block, coming.kv_head);
        ahead.streams[ahead.num_streams++] = page;
        ahead.streams[ahead.num_streams++] = page + ahead.length;
    }
    ahead.streams[ahead.num_streams] = ahead.streams[0];
    return ahead;
}

static void summarize_piece(float *summaries, const Attention *job, Visit visit, Visit coming) {
    int count = num_queries(job, visit.piece);
    Lookahead ahead = look_ahead(job, coming);
    for (int first = 0, height; first < count; first += height) {
        height = even_part(count - first, TILE_QUERIES);
        summarize(summaries + first * summary_floats(job->head_dim), job, visit, first, height, &ahead);
    }
}

static void merge(float *summaries, const float *later, int count, int dim) {
    int top = top_at(dim), sum = sum_at(dim);
    for (; count--; summaries += summary_floats(dim), later += summary_floats(dim)) {
        float peak = summaries[top] > later[top] ? summaries[top] : later[top];
        Floats old = exponential(splat(summaries[top] - peak)), new = exponential(splat(later[top] - peak));
        for (int i = 0; i < dim; i += LANES)
            store(summaries + i, multiply_add(load(summaries + i), old, load(later + i) * new));
        summaries[top] = peak;
        summaries[sum] = summaries[sum] * old[0] + later[sum] * new[0];
    }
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

static Visit visit_of(const Attention *job, int task, int segment) {
    if (task < 0) return (Visit){0};
    return (Visit){&job->pieces[task / job->num_kv_heads], task % job->num_kv_heads, segment};
}

size_t attention_thread_floats(int heads_per_kv_head, int head_dim) {
    return (size_t)2 * PIECE_ROWS * heads_per_kv_head * summary_floats(head_dim);
}

static void attend_whole(const void *argument, int index, int next, int thread) {
    const Attention *job = argument;
    size_t room = attention_thread_floats(heads_per_kv_head(job), job->head_dim);
    float *merged = job->thread_scratch + thread * room, *latest = merged + room / 2;
    Visit visit = visit_of(job, index, 0);
    for (int count = num_segments(visit.piece); visit.segment < count; visit.segment++) {
        Visit coming = visit.segment + 1 < count ? visit_of(job, index, visit.segment + 1) : visit_of(job, next, 0);
        summarize_piece(visit.segment ? latest : merged, job, visit, coming);
        if (visit.segment) merge(merged, latest, num_queries(job, visit.piece), job->head_dim);
    }
    conclude(job, visit, merged);
}

// The shared scratch is [segments][KV heads][rows][heads of one KV head] summaries.
static float *shared_summaries(const Attention *job, Visit visit) {
    size_t row = ((size_t)visit.segment * job->num_kv_heads + visit.kv_head) * job->num_rows + visit.piece->row;
    return job->shared_scratch + row * heads_per_kv_head(job) * summary_floats(job->head_dim);
}

static void attend_segment(const void *argument, int index, int next, int thread) {
    const Split *split = argument;
    const Attention *job = split->attention;
    Visit visit = visit_of(job, index / split->num_segments, index % split->num_segments);
    Visit coming = visit_of(job, next < 0 ? -1 : next / split->num_segments, next % split->num_segments);
    if (visit.segment < num_segments(visit.piece)) summarize_piece(shared_summaries(job, visit), job, visit, coming);
}

static void merge_segments(const void *argument, int index, int next, int thread) {
    const Attention *job = argument;
    Visit visit = visit_of(job, index, 0);
    float *merged = shared_summaries(job, visit);
    while (++visit.segment < num_segments(visit.piece))
        merge(merged, shared_summaries(job, visit), num_queries(job, visit.piece), job->head_dim);
    conclude(job, visit, merged);
}

void attend(Pool *pool, const Attention *job) {
    Split split = {job, 0};
    int64_t all_work = 0, largest_task = 0;
    for (const Piece *piece = job->pieces; piece < job->pieces + job->num_pieces; piece++) {
        int64_t work = (int64_t)piece->num_rows * context_length(piece);
        all_work += work * job->num_kv_heads;
        if (work > largest_task) largest_task = work;
        if (num_segments(piece) > split.num_segments) split.num_segments = num_segments(piece);
    }
    int num_tasks = job->num_pieces * job->num_kv_heads;
    int is_uneven = pool_size(pool) > 1 && 4 * pool_size(pool) * largest_task > all_work;
    size_t needed = (size_t)split.num_segments * job->num_rows * job->num_heads * summary_floats(job->head_dim);
    if (is_uneven && split.num_segments > 1 && needed <= MAX_SHARED_FLOATS) {
        pool_run(pool, attend_segment, &split, num_tasks * split.num_segments);
        pool_run(pool, merge_segments, job, num_tasks);
    } else {
        pool_run(pool, attend_whole, job, num_tasks);
    }
}
