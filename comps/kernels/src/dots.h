// The innermost loops: a few rows times a block of a panel, with their sums in registers. A result comes from the same
// operations in the same order, however many rows are beside it.
#pragma once

#include <string.h>

#include "activations.h"

// A block's first tile reads it from memory. It has fewer rows, since it may also need registers to turn weights.
#define FIRST_ROWS (REGISTERS > 16 ? 8 : 4)
#define TILE_ROWS (REGISTERS > 16 ? 10 : 6)
#define AHEAD 256  // bytes by which a low tile fetches each plane before it reads there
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
    Ints *scratch;  // as large as a block. A first tile of FIRST_ROWS leaves the weights that it has turned here
} Tile;

// Where a tile's weights come from: as they are packed, turned to int16 from either format, or as so turned before.
typedef enum { PACKED, FROM_BFLOAT16, FROM_FLOAT16, TURNED } Source;

INLINE int turns_weights(Source source) { return source == FROM_BFLOAT16 || source == FROM_FLOAT16; }

INLINE int tallest_tile(Arithmetic arithmetic, Source source) {
    if (arithmetic == SHORT_BYTES) return TILE_ROWS - 1;  // `add_halves` takes a register
    return turns_weights(source) || arithmetic == NIBBLES ? FIRST_ROWS : TILE_ROWS;
}

INLINE Ints word_at(const void *words, int index) {
    int32_t word;
    memcpy(&word, (const int32_t *)words + index, sizeof word);
    return splat_int(word);
}

INLINE Ints load_weights(const uint8_t *from, int word, Floats gains, Arithmetic arithmetic, Source source) {
    if (source == FROM_FLOAT16) return pair_up(load_halves(from), load_halves(from + sizeof(Ints) / 2), gains);
    Words words = (Words)load_ints(from);
    if (source == FROM_BFLOAT16) return pair_up((Floats)(words << 16), (Floats)(words & 0xffff0000), gains);
    return arithmetic == NIBBLES ? look_up_nibbles(repeat_table(LEVELS), (Ints)words, word % 2) : (Ints)words;
}

INLINE Ints add_products(Ints sums, Ints weights, Ints values, Arithmetic arithmetic) {
#if SHORT_SUMS
    if (arithmetic == SHORT_BYTES) return dot_short(sums, weights, values);
#endif
#if HAS_BFLOAT16
    if (arithmetic == BFLOAT16_PAIRS) return (Ints)dot_bfloat16((Floats)sums, weights, values);
#endif
    if (arithmetic == FLOATS) return (Ints)multiply_add((Floats)weights, (Floats)values, (Floats)sums);
    return arithmetic == PAIRS ? dot_pairs(sums, weights, values) : dot(sums, weights, values);
}

// Adds up `count` words of each row, with the strips that start at `strip`.
INLINE void add_strips(Ints sums[][2], const uint8_t *strip, size_t stride, const void *rows, int count,
                       const Floats gains[2], Ints *turned, int height, Arithmetic arithmetic, Source source) {
    UNROLLED for (int i = 0; i < count; i++) {
        int is_new = arithmetic != NIBBLES || i % 2 == 0;
        if (i && is_new) strip += stride;
        if (is_new && height <= FIRST_ROWS && source != TURNED)
            UNROLLED for (int line = 0; line < STRIP_BYTES; line += CACHE_LINE) prefetch_near(strip + AHEAD + line);
        Ints weights[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            if (source == TURNED) weights[half] = turned[2 * i + half];
            else weights[half] = load_weights(strip + half * sizeof(Ints), i, gains[half], arithmetic, source);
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
    const size_t step = (arithmetic == NIBBLES ? WORDS_PER_TURN / 2 : WORDS_PER_TURN) * plane_bytes;
    UNROLLED for (int r = 0; r < height; r++)
        sums[r][0] = sums[r][1] = splat_int(arithmetic <= BYTES ? ((const RowBytes *)rows)[r].offset : 0);
    ROLLED for (int part = 0; part < part_strips(arithmetic); part++, cell += STRIP_BYTES) {
        const uint8_t *strip = cell, *end = rows + 4 * NUM_PLANES;
        ROLLED for (; rows < end; rows += 4 * WORDS_PER_TURN, strip += step, turned += 2 * WORDS_PER_TURN)
            add_strips(sums, strip, plane_bytes, rows, WORDS_PER_TURN, gains, turned, height, arithmetic, source);
    }
}

INLINE void add_to_totals(Floats totals[][2], Ints sums[][2], const uint8_t *rows, const float *factors, int height,
                          Arithmetic arithmetic) {
    UNROLLED for (int r = 0; r < height; r++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            if (arithmetic > PAIRS) {
                totals[r][half] += (Floats)sums[r][half];
                continue;
            }
            Floats scale = splat(arithmetic == PAIRS ? ((RowPairs *)rows)[r].scale : ((RowBytes *)rows)[r].scale);
            if (arithmetic == NIBBLES) scale *= load(factors + half * LANES);
            totals[r][half] = multiply_add(to_floats(sums[r][half]), scale, totals[r][half]);
        }
    }
}

// Adds to the totals of `height` rows.
static void multiply_any_tile(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source);

INLINE void multiply_tile(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source) {
    const int part_bytes = part_strips(arithmetic) * STRIP_BYTES;
    const int rows_bytes = height * prepared_group_bytes(arithmetic);
    const size_t plane_bytes = tile->block.plane_bytes;
    const Floats gains[2] = {load(tile->gains), load(tile->gains + LANES)};
    const uint8_t *rows = tile->rows, *cell = tile->block.cells;
    for (int group = 0; group < tile->block.num_groups; group++, rows += tile->group_stride, cell += part_bytes) {
        const uint8_t *coming = tile->coming.cells + group * tile->coming.part_bytes;
        for (int plane = 0; plane < tile->coming.num_planes; plane++, coming += tile->coming.plane_bytes)
            UNROLLED for (int line = 0; line < part_bytes; line += CACHE_LINE) prefetch(coming + line);
        const uint8_t *next = group + 1 < tile->block.num_groups ? rows + tile->group_stride : tile->rows + rows_bytes;
        if (height > FIRST_ROWS)
            UNROLLED for (int i = 0; i < rows_bytes + CACHE_LINE - 1; i += CACHE_LINE) prefetch_near(next + i);
        const uint8_t *factors = cell + FACTOR_PLANE * plane_bytes;
        if (arithmetic == NIBBLES) prefetch_near(factors + AHEAD);
        Ints sums[TILE_ROWS][2], *turned = tile->scratch + group * NUM_PLANES * part_bytes / sizeof(Ints);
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
        add_to_totals(totals, sums, rows, (const float *)factors, height, arithmetic);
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
    else if (source == TURNED) multiply_rows(totals, tile, height, PAIRS, TURNED);
    else if (!HAS_BFLOAT16 && source == FROM_BFLOAT16) multiply_rows(totals, tile, height, PAIRS, FROM_BFLOAT16);
    else if (HAS_BFLOAT16 && arithmetic == BFLOAT16_PAIRS) multiply_rows(totals, tile, height, BFLOAT16_PAIRS, PACKED);
    else if (source == FROM_FLOAT16) multiply_rows(totals, tile, height, PAIRS, FROM_FLOAT16);
    else if (arithmetic == NIBBLES) multiply_rows(totals, tile, height, NIBBLES, PACKED);
    else multiply_rows(totals, tile, height, FLOATS, PACKED);
}
