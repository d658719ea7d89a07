// The innermost loops: a few rows times a block of a panel, with their sums in registers. A result comes from the same
// operations in the same order, however many rows are beside it.
#pragma once

#include <string.h>

#include "activations.h"

// Cells that follow each other in a panel.
typedef struct {
    const uint8_t *cells;
    size_t plane_bytes;
    int num_planes, part_bytes, num_groups;
} Block;

typedef struct {
    Block block;
    Block coming;  // some planes of the next block; each tile fetches its share, so that reading and arithmetic overlap
    const uint8_t *rows;
    size_t group_stride;
    const float *gains;
    Ints *pairs;  // the block's 16-bit weights as int16, which its first tile leaves here for the others
} Tile;

// Where a tile's weights come from: as they are packed, turned to int16 from either format, or as so turned before.
typedef enum { PACKED, FROM_BFLOAT16, FROM_FLOAT16, TURNED } Source;

// As many rows as the registers hold, beside what unpacking the weights takes.
INLINE int tallest_tile(Arithmetic arithmetic, Source source) {
    if (REGISTERS > 16) return 8;
    return source == FROM_BFLOAT16 || source == FROM_FLOAT16 ? 2 : arithmetic == NIBBLES ? 4 : 6;
}

INLINE Ints word_at(const void *words, int index) {
    int32_t word;
    memcpy(&word, (const int32_t *)words + index, sizeof word);
    return splat_int(word);
}

INLINE Ints load_weights(const uint8_t *strip, int half, int word, const Tile *tile, Arithmetic arithmetic,
                         Source source) {
    strip += half * sizeof(Ints);
    if (source == FROM_FLOAT16)
        return pair_up(load_halves(strip), load_halves(strip + sizeof(Ints) / 2), load(tile->gains + half * LANES));
    Ints weights = load_ints(strip);
    if (source == FROM_BFLOAT16) {
        Floats first = (Floats)((Words)weights << 16), second = (Floats)((Words)weights & 0xffff0000);
        return pair_up(first, second, load(tile->gains + half * LANES));
    }
    return arithmetic == NIBBLES ? look_up_nibbles(repeat_table(LEVELS), weights, word % 2) : weights;
}

INLINE Ints add_products(Ints sums, Ints weights, Ints values, Arithmetic arithmetic) {
#if SHORT_SUMS
    if (arithmetic == BYTES) return dot_short(sums, weights, values);
#endif
#if HAS_BFLOAT16
    if (arithmetic == BFLOAT16_PAIRS) return (Ints)dot_bfloat16((Floats)sums, weights, values);
#endif
    if (arithmetic == FLOATS) return (Ints)multiply_add((Floats)weights, (Floats)values, (Floats)sums);
    return arithmetic == PAIRS ? dot_pairs(sums, weights, values) : dot(sums, weights, values);
}

INLINE Floats add_sums(Floats totals, Ints sums, const void *row, const float *factors, Arithmetic arithmetic) {
    if (arithmetic > PAIRS) return totals + (Floats)sums;
#if SHORT_SUMS
    if (arithmetic == BYTES) sums = add_halves(sums);
#endif
    Floats scale = splat(arithmetic == PAIRS ? ((const RowPairs *)row)->scale : ((const RowBytes *)row)->scale);
    if (arithmetic == NIBBLES) scale *= load(factors);
    return multiply_add(to_floats(sums), scale, totals);
}

INLINE void fetch_cell(const Block *block, int group, int part_bytes) {
    const uint8_t *part = block->cells + group * block->part_bytes;
    for (int plane = 0; plane < block->num_planes; plane++, part += block->plane_bytes)
        UNROLLED for (int line = 0; line < part_bytes; line += CACHE_LINE) prefetch(part + line);
}

INLINE void multiply_tile(Floats totals[][2], const Tile *tile, const int height, const Arithmetic arithmetic,
                          const Source source) {
    const int part_strips = arithmetic <= BYTES ? 1 : arithmetic == FLOATS ? 4 : 2, num_words = NUM_PLANES * part_strips;
    const int words_per_plane = arithmetic == NIBBLES ? 2 : part_strips;
    const int words_per_sum = SHORT_SUMS && arithmetic == BYTES ? SPAN : num_words;
    const size_t row_bytes = prepared_group_bytes(arithmetic);
    const size_t plane_bytes = source == TURNED ? (size_t)part_strips * STRIP_BYTES : tile->block.plane_bytes;
    const uint8_t *rows = tile->rows;
    Ints *pairs = tile->pairs;
    for (int group = 0; group < tile->block.num_groups; group++, rows += tile->group_stride, pairs += 2 * num_words) {
        fetch_cell(&tile->coming, group, part_strips * STRIP_BYTES);
        const uint8_t *part = source == TURNED ? (uint8_t *)pairs : tile->block.cells + group * part_strips * STRIP_BYTES;
        UNROLLED for (int first = 0; first < num_words; first += words_per_sum) {
            Ints sums[8][2];
            UNROLLED for (int r = 0; r < height; r++) {
                const RowBytes *row = (const RowBytes *)(rows + r * row_bytes);
                sums[r][0] = sums[r][1] = arithmetic <= BYTES ? word_at(row->offsets, first / SPAN) : splat_int(0);
            }
            _Pragma("GCC unroll 8") for (int word = first; word < first + words_per_sum; part += plane_bytes) {
                UNROLLED for (int i = 0; i < words_per_plane; i++, word++) {
                    Ints weights[2];
                    UNROLLED for (int half = 0; half < 2; half++) {
                        const uint8_t *strip = part + i % part_strips * STRIP_BYTES;
                        weights[half] = load_weights(strip, half, i, tile, arithmetic, source);
                        if (source == FROM_BFLOAT16 || source == FROM_FLOAT16) pairs[2 * word + half] = weights[half];
                    }
                    UNROLLED for (int r = 0; r < height; r++) {
                        Ints values = word_at(rows + r * row_bytes, word);
                        sums[r][0] = add_products(sums[r][0], weights[0], values, arithmetic);
                        sums[r][1] = add_products(sums[r][1], weights[1], values, arithmetic);
                    }
                }
            }
            UNROLLED for (int r = 0; r < height; r++) {
                UNROLLED for (int half = 0; half < 2; half++) {
                    const float *factors = (const float *)part + half * LANES;
                    totals[r][half] = add_sums(totals[r][half], sums[r][half], rows + r * row_bytes, factors, arithmetic);
                }
            }
        }
    }
}

// Makes the height a constant too.
INLINE void multiply_tile_of(Floats totals[][2], const Tile *tile, int height, Arithmetic arithmetic, Source source) {
#define CASE(HEIGHT) \
    if (HEIGHT <= tallest_tile(arithmetic, source) && height == HEIGHT) multiply_tile(totals, tile, HEIGHT, arithmetic, source);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
#undef CASE
}

// Adds to the totals of `height` rows.
static __attribute__((noinline)) void multiply_any_tile(Floats totals[][2], const Tile *tile, int height,
                                                        Arithmetic arithmetic, Source source) {
    if (arithmetic == BYTES) multiply_tile_of(totals, tile, height, BYTES, PACKED);
    else if (source == TURNED) multiply_tile_of(totals, tile, height, PAIRS, TURNED);
    else if (!HAS_BFLOAT16 && source == FROM_BFLOAT16) multiply_tile_of(totals, tile, height, PAIRS, FROM_BFLOAT16);
    else if (source == FROM_FLOAT16) multiply_tile_of(totals, tile, height, PAIRS, FROM_FLOAT16);
    else if (HAS_BFLOAT16 && arithmetic == BFLOAT16_PAIRS) multiply_tile_of(totals, tile, height, BFLOAT16_PAIRS, PACKED);
    else if (arithmetic == NIBBLES) multiply_tile_of(totals, tile, height, NIBBLES, PACKED);
    else multiply_tile_of(totals, tile, height, FLOATS, PACKED);
}
