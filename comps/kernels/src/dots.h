// The innermost loops: a few rows times a block of a panel, with their sums in registers. A result comes from the same
// operations in the same order, however many rows are beside it.
#pragma once

#include <string.h>

#include "activations.h"
#include "scales.h"

// A block's first tile reads it from memory. It has fewer rows, since it may also need registers to turn weights.
#define FIRST_ROWS (REGISTERS > 16 ? 8 : 4)
#define TILE_ROWS (REGISTERS > 16 ? 10 : 6)
#define WORDS_PER_TURN 4
#define ROLLED _Pragma("GCC unroll 1")  // unrolled, these loops would take four times as long to compile

// Cells that follow each other in a panel.
typedef struct {
    const uint8_t *cells;
    size_t plane_bytes;
    int num_planes, part_bytes, num_groups;
} Block;

typedef struct {
    Block block;
    Block coming;  // some planes of the next block, which this tile fetches, so that reading and arithmetic overlap
    const uint8_t *rows;
    size_t group_stride;
    const float *gains;
    const uint16_t *lengths;
    const Scaling *scalings;  // for each run of the block
    const uint8_t *levels;
    int run_width, has_outliers;
    Ints *scratch;  // as large as a block. A first tile of FIRST_ROWS leaves the weights that it has turned here
} Tile;

// Where a tile's weights come from: as they are packed, as turned before, or turned now: nibbles to bytes, and the
// others to int16.
typedef enum { PACKED, TURNED, FROM_INT4, FROM_TABLE, FROM_INT8, FROM_FLOAT8, FROM_BFLOAT16, FROM_FLOAT16 } Source;

INLINE int turns_weights(Source source) { return source > TURNED; }

INLINE Source source_of(const Matrix *matrix) {
    Arithmetic arithmetic = arithmetic_of(matrix);
    if (arithmetic == WIDENED_PAIRS) return matrix->code == INTEGER ? FROM_INT8 : FROM_FLOAT8;
    if (arithmetic == PAIRS) return matrix->format == BFLOAT16 ? FROM_BFLOAT16 : FROM_FLOAT16;
    return !is_nibbles(arithmetic) ? PACKED : matrix->code == INTEGER ? FROM_INT4 : FROM_TABLE;
}

// The words that a row has in a cell. Where weights have scales, a strip serves two.
INLINE int cell_words(Arithmetic arithmetic) { return arithmetic <= BYTES ? 16 : arithmetic == FLOATS ? 64 : 32; }

INLINE int tallest_tile(Arithmetic arithmetic, Source source) {
    if (arithmetic == SHORT_BYTES) return TILE_ROWS - 1;  // `add_halves` takes a register
    return turns_weights(source) ? FIRST_ROWS : TILE_ROWS;
}

// A low tile fetches each plane so far before it reads there. Nibbles have half the planes, so with AVX-512 they go
// twice as far, to keep as many bytes under way.
INLINE int bytes_ahead(Arithmetic arithmetic) { return is_nibbles(arithmetic) && LANES == 16 ? 512 : 256; }

INLINE Ints word_at(const void *words, int index) {
    int32_t word;
    memcpy(&word, (const int32_t *)words + index, sizeof word);
    return splat_int(word);
}

INLINE Ints turn_nibbles(Words words, int high, Floats table, Source source) {
    if (source == FROM_TABLE) return look_up_nibbles((Ints)table, (Ints)words, high);
    return (Ints)((high ? words >> 4 : words) & 0x0f0f0f0f);
}

// The key is what turning takes: the table of levels, the zero points or the gains.
INLINE Ints load_weights(const uint8_t *from, int word, Floats key, Source source) {
    const uint8_t *bytes = from + word % 2 * sizeof(Ints) / 2;
    if (source == FROM_INT8) return (Ints)((HalfWords)widen_bytes(bytes) - (HalfWords)key);
    if (source == FROM_FLOAT8) {
        Floats x[2];
        load_float8(x, bytes);
        return join_halves((Ints)(x[0] + key), (Ints)(x[1] + key));
    }
    if (source == FROM_FLOAT16) return pair_up(load_halves(from), load_halves(from + sizeof(Ints) / 2), key);
    Words words = (Words)load_ints(from);
    if (source == FROM_BFLOAT16) return pair_up((Floats)(words << 16), (Floats)(words & 0xffff0000), key);
    return source == PACKED ? (Ints)words : turn_nibbles(words, word % 2, key, source);
}

INLINE Ints add_products(Ints sums, Ints weights, Ints values, Arithmetic arithmetic) {
#if SHORT_SUMS
    if (arithmetic <= SHORT_BYTES) return dot_short(sums, weights, values);
#endif
#if HAS_BFLOAT16
    if (arithmetic == BFLOAT16_PAIRS) return (Ints)dot_bfloat16((Floats)sums, weights, values);
#endif
    if (arithmetic == FLOATS) return (Ints)multiply_add((Floats)weights, (Floats)values, (Floats)sums);
    return arithmetic > BYTES ? dot_pairs(sums, weights, values) : dot(sums, weights, values);
}

// Adds up `count` words of each row, with the strips that start at `strip`.
INLINE void add_strips(Ints sums[][2], const uint8_t *strip, size_t stride, const void *rows, int count,
                       const Floats keys[2], Ints *turned, int height, Arithmetic arithmetic, Source source) {
    UNROLLED for (int i = 0; i < count; i++) {
        int is_new = !has_scales(arithmetic) || i % 2 == 0;
        if (i && is_new) strip += stride;
        if (is_new && height <= FIRST_ROWS && source != TURNED)
            UNROLLED for (int line = 0; line < STRIP_BYTES; line += CACHE_LINE)
                prefetch_near(strip + bytes_ahead(arithmetic) + line);
        Ints weights[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            if (source == TURNED) weights[half] = turned[2 * i + half];
            else weights[half] = load_weights(strip + half * sizeof(Ints), i, keys[half], source);
            KEEP_IN_REGISTER(weights[half]);
            if (turns_weights(source) && height == FIRST_ROWS) turned[2 * i + half] = weights[half];
        }
        UNROLLED for (int r = 0; r < height; r++) {
            Ints values = word_at((const uint8_t *)rows + r * prepared_group_bytes(arithmetic), i);
            sums[r][0] = add_products(sums[r][0], weights[0], values, arithmetic);
            sums[r][1] = add_products(sums[r][1], weights[1], values, arithmetic);
        }
    }
}

#if SHORT_SUMS
INLINE int short_sums_fit(const RowBytes *rows, int height, const uint16_t *lengths, int tier) {
    int bits = 0;
    UNROLLED for (int r = 0; r < height; r++) bits |= rows[r].lengths[tier] * lengths[tier];
    return bits <= INT16_MAX;
}

INLINE void add_short_cell(Ints sums[][2], const uint8_t *cell, size_t plane_bytes, const RowBytes *rows, Ints *scratch,
                           int height, int tier) {
    const int span = SPAN >> tier;
    UNROLLED for (int first = 0; first < NUM_PLANES; first += span, cell += span * plane_bytes) {
        UNROLLED for (int r = 0; r < height; r++)
            sums[r][0] = sums[r][1] = word_at(rows[r].span_offsets, tier * NUM_SPANS + first / span);
        add_strips(sums, cell, plane_bytes, rows->values + 4 * first, span, (Floats[2]){0}, NULL, height, SHORT_BYTES,
                   PACKED);
        UNROLLED for (int i = 0; i < 2 * height; i++) {
            Ints wide = add_halves(sums[i / 2][i % 2]);
            if (first) wide = (Ints)((Words)wide + (Words)scratch[i]);
            if (first + span < NUM_PLANES) scratch[i] = wide;
            else sums[i / 2][i % 2] = wide;
        }
        __asm__ volatile("" ::: "memory");  // else the compiler holds on to these, and spills what the loop needs
    }
}
#endif

INLINE void add_cell(Ints sums[][2], const uint8_t *cell, size_t plane_bytes, const uint8_t *rows,
                     const Floats gains[2], Ints *turned, int height, Arithmetic arithmetic, Source source) {
    const size_t step = WORDS_PER_TURN * plane_bytes;
    UNROLLED for (int r = 0; r < height; r++)
        sums[r][0] = sums[r][1] = splat_int(arithmetic <= BYTES ? ((const RowBytes *)rows)[r].offset : 0);
    ROLLED for (int part = 0; part < part_strips(arithmetic); part++, cell += STRIP_BYTES) {
        const uint8_t *strip = cell, *end = rows + 4 * NUM_PLANES;
        ROLLED for (; rows < end; rows += 4 * WORDS_PER_TURN, strip += step, turned += 2 * WORDS_PER_TURN)
            add_strips(sums, strip, plane_bytes, rows, WORDS_PER_TURN, gains, turned, height, arithmetic, source);
    }
}

INLINE void add_to_totals(Floats totals[][2], Ints sums[][2], const uint8_t *rows, int height, Arithmetic arithmetic) {
    UNROLLED for (int r = 0; r < height; r++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            if (arithmetic > PAIRS) {
                totals[r][half] += (Floats)sums[r][half];
                continue;
            }
            Floats scale = splat(arithmetic == PAIRS ? ((RowPairs *)rows)[r].scale : ((RowBytes *)rows)[r].scale);
            totals[r][half] = multiply_add(to_floats(sums[r][half]), scale, totals[r][half]);
        }
    }
}

// Ends one row's sums of a run of nibbles: takes the zero points away, and adds the outliers.
INLINE void finish_run(Ints sums[2], const Run *run, const Scaling *scaling, const Tile *tile, const uint8_t *cell,
                       const Ints *turned, Floats table, Arithmetic arithmetic, Source source) {
    UNROLLED for (int half = 0; half < 2; half++) {
#if SHORT_SUMS
        sums[half] = add_halves(sums[half]);
#endif
        sums[half] = dot_pairs(sums[half], scaling->zeros[half], splat_int(run->sums));
    }
    if (arithmetic == NIBBLES && !tile->has_outliers) return;
    UNROLLED for (int i = 0; i < run_outliers(arithmetic); i++) {
        const Outlier *outlier = run->outliers + i;
        const uint32_t word = outlier->word;
        UNROLLED for (int half = 0; half < 2; half++) {
            const uint8_t *strip = cell + word / 2 * tile->block.plane_bytes + half * sizeof(Ints);
            Ints weights = source == TURNED ? turned[2 * word + half]
                                            : turn_nibbles((Words)load_ints(strip) >> word % 2 * 4, 0, table, source);
            Ints column = add_products(splat_int(0), weights, splat_int(outlier->selector), arithmetic);
            sums[half] = dot_pairs(sums[half], column, splat_int(outlier->value));
        }
    }
}

// Adds a cell whose weights have scales to the totals. Gives the next cell's scalings.
INLINE const Scaling *add_runs(Floats totals[][2], const Tile *tile, const uint8_t *cell, const uint8_t *rows,
                               const Scaling *scaling, const Floats gains[2], Ints *turned, int height,
                               Arithmetic arithmetic, Source source) {
    const size_t plane_bytes = tile->block.plane_bytes, row_bytes = prepared_group_bytes(arithmetic);
    const int run_words = (arithmetic == NIBBLES ? GROUP : tile->run_width) / (GROUP / cell_words(arithmetic));
    const Floats table = source == FROM_TABLE ? (Floats)repeat_table(tile->levels) : splat(0);
    const uint8_t *strip = cell, *runs = ((const RowRuns *)rows)->runs;
    ROLLED for (int word = 0; word < cell_words(arithmetic); scaling++, runs += run_bytes(arithmetic)) {
        Ints sums[TILE_ROWS][2];
        Floats keys[2] = {table, table};
        UNROLLED for (int half = 0; half < 2; half++)
            if (source != FROM_TABLE) keys[half] = source == FROM_INT8 ? (Floats)scaling->zeros[half] : gains[half];
        UNROLLED for (int r = 0; r < height; r++) {
            const Run *run = (const Run *)(runs + r * row_bytes);
            sums[r][0] = sums[r][1] = splat_int(SHORT_SUMS && is_nibbles(arithmetic) ? run->offsets : 0);
        }
        const int end = word + run_words;
        ROLLED do {
            add_strips(sums, strip, plane_bytes, rows + 4 * word, WORDS_PER_TURN, keys, turned + 2 * word, height,
                       arithmetic, source);
            strip += WORDS_PER_TURN / 2 * plane_bytes;
        } while ((word += WORDS_PER_TURN) < end);
        UNROLLED for (int r = 0; r < height; r++) {
            const Run *run = (const Run *)(runs + r * row_bytes);
            if (is_nibbles(arithmetic))
                finish_run(sums[r], run, scaling, tile, cell, turned, table, arithmetic, source);
            Floats scale = splat(is_nibbles(arithmetic) ? run->scale : ((const RowPairs *)rows)[r].scale);
            UNROLLED for (int i = 0; i < 2; i++)
                totals[r][i] = multiply_add(to_floats(sums[r][i]), scale * scaling->scales[i], totals[r][i]);
        }
    }
    return scaling;
}

// Adds to the totals of `height` rows.
static void multiply_any_tile(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source);

INLINE void multiply_tile(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source) {
    const int part_bytes = part_strips(arithmetic) * STRIP_BYTES;
    const int rows_bytes = height * prepared_group_bytes(arithmetic);
    const size_t plane_bytes = tile->block.plane_bytes;
    const Floats gains[2] = {load(tile->gains), load(tile->gains + LANES)};
    const uint8_t *rows = tile->rows, *cell = tile->block.cells;
    const Scaling *scaling = tile->scalings;
    for (int group = 0; group < tile->block.num_groups; group++, rows += tile->group_stride, cell += part_bytes) {
        const uint8_t *coming = tile->coming.cells + group * tile->coming.part_bytes;
        for (int plane = 0; plane < tile->coming.num_planes; plane++, coming += tile->coming.plane_bytes)
            UNROLLED for (int line = 0; line < part_bytes; line += CACHE_LINE) prefetch(coming + line);
        const uint8_t *next = group + 1 < tile->block.num_groups ? rows + tile->group_stride : tile->rows + rows_bytes;
        if (height > FIRST_ROWS)
            UNROLLED for (int i = 0; i < rows_bytes + CACHE_LINE - 1; i += CACHE_LINE) prefetch_near(next + i);
        Ints sums[TILE_ROWS][2], *turned = tile->scratch + group * 2 * cell_words(arithmetic);
        if (has_scales(arithmetic)) {
            scaling = add_runs(totals, tile, cell, rows, scaling, gains, turned, height, arithmetic, source);
            continue;
        }
        if (arithmetic != SHORT_BYTES)
            add_cell(sums, cell, plane_bytes, rows, gains, turned, height, arithmetic, source);
#if SHORT_SUMS
        else if (short_sums_fit((const RowBytes *)rows, height, tile->lengths + group * NUM_TIERS, 0))
            add_short_cell(sums, cell, plane_bytes, (const RowBytes *)rows, tile->scratch, height, 0);
        else if (short_sums_fit((const RowBytes *)rows, height, tile->lengths + group * NUM_TIERS, 1))
            add_short_cell(sums, cell, plane_bytes, (const RowBytes *)rows, tile->scratch, height, 1);
        else {
            Tile one_cell = *tile;
            one_cell.block.cells = cell, one_cell.block.num_groups = 1, one_cell.rows = rows;
            one_cell.coming.num_planes = 0;
            multiply_any_tile(totals, &one_cell, height, BYTES, PACKED);
            continue;
        }
#endif
        add_to_totals(totals, sums, rows, height, arithmetic);
    }
}

// Makes the height a constant too.
INLINE void multiply_rows(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source) {
#define CASE(HEIGHT)                                                    \
    if (HEIGHT <= tallest_tile(arithmetic, source) && height == HEIGHT) \
        multiply_tile(totals, tile, HEIGHT, arithmetic, source);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10)
#undef CASE
}

static __attribute__((noinline)) void multiply_any_tile(Floats totals[][2], const Tile *tile, int height,
                                                        Arithmetic arithmetic, Source source) {
    if (SHORT_SUMS && arithmetic == SHORT_BYTES) multiply_rows(totals, tile, height, SHORT_BYTES, PACKED);
    else if (arithmetic == BYTES) multiply_rows(totals, tile, height, BYTES, PACKED);
    else if (arithmetic == NIBBLES && source == TURNED) multiply_rows(totals, tile, height, NIBBLES, TURNED);
    else if (arithmetic == NIBBLES && source == FROM_INT4) multiply_rows(totals, tile, height, NIBBLES, FROM_INT4);
    else if (arithmetic == NIBBLES) multiply_rows(totals, tile, height, NIBBLES, FROM_TABLE);
    else if (arithmetic == FINE_NIBBLES && source == TURNED) multiply_rows(totals, tile, height, FINE_NIBBLES, TURNED);
    else if (source == FROM_INT4) multiply_rows(totals, tile, height, FINE_NIBBLES, FROM_INT4);
    else if (arithmetic == FINE_NIBBLES) multiply_rows(totals, tile, height, FINE_NIBBLES, FROM_TABLE);
    else if (source == FROM_INT8) multiply_rows(totals, tile, height, WIDENED_PAIRS, FROM_INT8);
    else if (source == FROM_FLOAT8) multiply_rows(totals, tile, height, WIDENED_PAIRS, FROM_FLOAT8);
    else if (arithmetic == WIDENED_PAIRS) multiply_rows(totals, tile, height, WIDENED_PAIRS, TURNED);
    else if (source == TURNED) multiply_rows(totals, tile, height, PAIRS, TURNED);
    else if (!HAS_BFLOAT16 && source == FROM_BFLOAT16) multiply_rows(totals, tile, height, PAIRS, FROM_BFLOAT16);
    else if (HAS_BFLOAT16 && arithmetic == BFLOAT16_PAIRS) multiply_rows(totals, tile, height, BFLOAT16_PAIRS, PACKED);
    else if (source == FROM_FLOAT16) multiply_rows(totals, tile, height, PAIRS, FROM_FLOAT16);
    else multiply_rows(totals, tile, height, FLOATS, PACKED);
}
