// A term's data is a and then b, each in couples and filled up with zeros. Ranks come in quads.
//
// - a is [quads][inputs / COUPLE][QUAD], and a couple has consecutive inputs.
// - b is [vectors of the matrix's outputs that it touches][rank / 2], and a couple has two ranks.
#include "low_rank.h"

#include <string.h>

#define QUAD 4
#define SHRINK_HEIGHT (REGISTERS / 8)
#define EXPAND_HEIGHT 4
#define AHEAD_BYTES 2048

INLINE int padded_rank(const Term *term) { return round_up(term->rank, QUAD); }
INLINE int first_vector(const Term *term) { return term->first_output / LANES; }
INLINE int end_vector(const Term *term) { return divide_up(term->first_output + term->num_outputs, LANES); }
INLINE size_t rank_bytes(const Term *term) { return round_up(term->num_inputs, COUPLE) * format_bytes(term->a_format); }
INLINE size_t vector_bytes(const Term *term) { return padded_rank(term) * LANES * format_bytes(term->b_format); }
INLINE uint8_t *b_of(const Term *term) { return term->data + padded_rank(term) * rank_bytes(term); }

size_t term_bytes(const Term *term) {
    size_t size = padded_rank(term) * rank_bytes(term) + (end_vector(term) - first_vector(term)) * vector_bytes(term);
    return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

INLINE void put(void *to, size_t couple, int within, const void *from, size_t index, Format format) {
    size_t place = couple * COUPLE + place_in_couple(within, format);
    if (format == FLOAT32) ((float *)to)[place] = ((const float *)from)[index];
    else ((uint16_t *)to)[place] = ((const uint16_t *)from)[index];
}

void term_pack(const Term *term, const void *a, const void *b) {
    size_t rank = term->rank, width = term->num_inputs, num_couples = divide_up(width, COUPLE);
    for (size_t k = 0; k < rank; k++)
        for (size_t i = 0; i < width; i++)
            put(term->data, (k / QUAD * num_couples + i / COUPLE) * QUAD + k % QUAD, i % COUPLE, a, k * width + i,
                term->a_format);
    for (size_t output = 0, i = term->first_output % LANES; output < (size_t)term->num_outputs; output++, i++)
        for (size_t k = 0; k < rank; k++)
            put(b_of(term), (i / LANES * padded_rank(term) + k) / 2, k % 2 * LANES + i % LANES, b, output * rank + k,
                term->b_format);
}

static int total_rank(const LowRank *low_rank) {
    int rank = 0;
    for (int i = 0; i < low_rank->num_terms; i++) rank += padded_rank(low_rank->terms + i);
    return rank;
}

void form_crews(Shrunk *shrunk, const LowRank *low_ranks, const int32_t *adapters, const int32_t *step_rows,
                int count) {
    shrunk->num_crews = shrunk->stride = 0;
    if (!low_ranks || !adapters) return;
    uint8_t is_placed[MAX_ROWS] = {0};
    for (int row = 0, end = 0; row < count; row++) {
        int adapter = adapters[step_rows[row]], first = end;
        if (is_placed[row] || adapter < 0 || !low_ranks[adapter].num_terms) continue;
        for (int other = row; other < count; other++)
            if (adapters[step_rows[other]] == adapter) is_placed[other] = 1, shrunk->rows[end++] = other;
        shrunk->crews[shrunk->num_crews++] = (Crew){low_ranks + adapter, first, end - first};
        shrunk->stride = larger(shrunk->stride, total_rank(low_ranks + adapter));
    }
}

// A thread's copy of a few rows of a crew, normed and filled up with zeros. It serves all their quads.
typedef struct {
    int part;
    _Alignas(CACHE_LINE) float values[];
} Inputs;

typedef struct {
    const Shrunk *shrunk;
    const float *from;
    int width;
    Norm norm;
    float epsilon;
    uint8_t *inputs;
    Crew parts[MAX_ROWS];
} Shrinking;

static size_t inputs_bytes(int width) {
    return sizeof(Inputs) + round_up(SHRINK_HEIGHT * round_up(width, COUPLE) * sizeof(float), CACHE_LINE);
}

static Inputs *inputs_of(const Shrinking *job, int thread) {
    return (Inputs *)(job->inputs + thread * inputs_bytes(job->width));
}

size_t shrink_scratch_bytes(const Pool *pool, const LowRank *low_ranks, int num_adapters, int num_inputs) {
    int rank = 0;
    for (int i = 0; low_ranks && i < num_adapters; i++) rank = larger(rank, total_rank(low_ranks + i));
    return rank ? pool_size(pool) * inputs_bytes(num_inputs) + (size_t)MAX_ROWS * rank * sizeof(float) : 0;
}

static void copy_inputs(Inputs *inputs, const Shrinking *job, int part) {
    int width = job->width, padded = round_up(width, COUPLE);
    for (int r = 0; r < job->parts[part].count; r++) {
        const float *from = job->from + (size_t)job->shrunk->rows[job->parts[part].first + r] * width;
        float *to = inputs->values + r * padded;
        if (job->norm.weight) normalize(to, from, width, job->norm, job->epsilon);
        else memcpy(to, from, width * sizeof *to);
        memset(to + width, 0, (padded - width) * sizeof *to);
    }
    inputs->part = part;
}

INLINE void shrink_tile(float *to, int stride, const float *x, int width, const uint8_t *a, const int height,
                        const Format format) {
    Floats sums[SHRINK_HEIGHT][QUAD], weights[2];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int k = 0; k < QUAD; k++) sums[r][k] = splat(0);
    for (const float *end = x + width; x < end; x += COUPLE) {
        UNROLLED for (int i = 0; i < QUAD * COUPLE * format_bytes(format); i += CACHE_LINE)
            prefetch_near(a + AHEAD_BYTES + i);
        UNROLLED for (int k = 0; k < QUAD; k++, a += COUPLE * format_bytes(format)) {
            load_couple(weights, a, format);
            UNROLLED for (int i = 0; i < 2; i++)
                UNROLLED for (int r = 0; r < height; r++)
                    sums[r][k] = multiply_add(load(x + r * width + i * LANES), weights[i], sums[r][k]);
        }
    }
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int k = 0; k < QUAD; k++) to[r * stride + k] = total(sums[r][k]);
}

// Makes the height and the format constants, so that each case keeps its sums in registers.
#define WITH_HEIGHT(HEIGHT, most, height, format, function, ...)                          \
    if (HEIGHT <= most && height == HEIGHT) {                                             \
        if (format == FLOAT32) function(__VA_ARGS__, HEIGHT, FLOAT32);                    \
        else if (format == FLOAT16) function(__VA_ARGS__, HEIGHT, FLOAT16);               \
        else function(__VA_ARGS__, HEIGHT, BFLOAT16);                                     \
    }
#define SPECIALISED(...) \
    WITH_HEIGHT(1, __VA_ARGS__) WITH_HEIGHT(2, __VA_ARGS__) WITH_HEIGHT(3, __VA_ARGS__) WITH_HEIGHT(4, __VA_ARGS__)

// Each part has as many tasks as the highest rank needs.
static void shrink_quad(const void *argument, int index, int next, int thread) {
    const Shrinking *job = argument;
    int stride = job->shrunk->stride, part = index / (stride / QUAD), k = index % (stride / QUAD) * QUAD;
    Crew crew = job->parts[part];
    float *to = job->shrunk->values + crew.first * stride + k;
    const Term *term = crew.low_rank->terms, *end = term + crew.low_rank->num_terms;
    while (term < end && k >= padded_rank(term)) k -= padded_rank(term++);
    if (term == end) return;
    Inputs *inputs = inputs_of(job, thread);
    if (inputs->part != part) copy_inputs(inputs, job, part);
    SPECIALISED(SHRINK_HEIGHT, crew.count, term->a_format, shrink_tile, to, stride, inputs->values,
                round_up(job->width, COUPLE), term->data + k * rank_bytes(term))
}

void shrink(Pool *pool, Shrunk *shrunk, const float *from, int num_inputs, Norm norm, float epsilon, void *scratch) {
    Shrinking job = {shrunk, from, num_inputs, norm, epsilon, scratch};
    for (int thread = 0; thread < pool_size(pool); thread++) inputs_of(&job, thread)->part = -1;
    shrunk->values = (float *)inputs_of(&job, pool_size(pool));
    int num_parts = 0;
    for (const Crew *crew = shrunk->crews; crew < shrunk->crews + shrunk->num_crews; crew++)
        for (int done = 0; done < crew->count; done += SHRINK_HEIGHT)
            job.parts[num_parts++] =
                (Crew){crew->low_rank, crew->first + done, smaller(crew->count - done, SHRINK_HEIGHT)};
    pool_run(pool, shrink_quad, &job, num_parts * (shrunk->stride / QUAD));
}

// Row r adds to `to[2 * rows[r]]`.
INLINE void expand_tile(Floats *to, const int *rows, const float *values, int stride, const uint8_t *b, int rank,
                        const int height, const Format format) {
    Floats sums[EXPAND_HEIGHT][2], weights[2];
    UNROLLED for (int r = 0; r < height; r++) sums[r][0] = sums[r][1] = splat(0);
    for (const float *end = values + rank; values < end; values += QUAD) {
        UNROLLED for (int k = 0; k < QUAD; k += 2, b += COUPLE * format_bytes(format)) {
            load_couple(weights, b, format);
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int i = 0; i < 2; i++)
                    sums[r][i] = multiply_add(splat(values[r * stride + k + i]), weights[i], sums[r][i]);
        }
    }
    UNROLLED for (int r = 0; r < height; r++) to[2 * rows[r]] += sums[r][0] + sums[r][1];
}

// The term's vectors in a panel, counted from its own first. There may be none.
typedef struct {
    int first, end;
} Vectors;

INLINE Vectors vectors_in(const Term *term, int panel, int per_panel) {
    int first = per_panel * panel - first_vector(term);
    return (Vectors){larger(first, 0), smaller(first + per_panel, end_vector(term) - first_vector(term))};
}

// `values` are the term's of the first of all rows.
static void expand_term(Floats to[][2], const Shrunk *shrunk, Crew crew, const Term *term, const float *values,
                        int per_panel, int panel, int next) {
    Vectors own = vectors_in(term, panel, per_panel), coming = vectors_in(term, next, per_panel);
    const uint8_t *b = b_of(term);
    ptrdiff_t size = vector_bytes(term), stride = shrunk->stride;
    for (int v = own.first; v < own.end; v++) {
        int half = term->is_value + (first_vector(term) + v - per_panel * panel);
        for (int row = crew.first; row < crew.first + crew.count; row += EXPAND_HEIGHT) {
            int height = smaller(crew.first + crew.count - row, EXPAND_HEIGHT);
            SPECIALISED(EXPAND_HEIGHT, height, term->b_format, expand_tile, to[0] + half, shrunk->rows + row,
                        values + row * stride, stride, b + v * size, padded_rank(term))
        }
    }
    for (ptrdiff_t i = coming.first * size; i < coming.end * size; i += CACHE_LINE) prefetch(b + i);
}

void expand(Floats to[][2], int num_rows, const Shrunk *shrunk, const Matrix *matrix, int panel, int next) {
    memset(to, 0, num_rows * sizeof *to);
    for (const Crew *crew = shrunk->crews; crew < shrunk->crews + shrunk->num_crews; crew++) {
        const float *values = shrunk->values;
        const Term *term = crew->low_rank->terms, *end = term + crew->low_rank->num_terms;
        for (; term < end; values += padded_rank(term++))
            expand_term(to, shrunk, *crew, term, values, panel_outputs(matrix) / LANES, panel, next);
    }
}
