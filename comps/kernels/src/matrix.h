// Packed weights. Rows come in panels of PANEL, and a cell is one panel's part of one group of columns.
//
// A matrix is several planes, each with a part of every cell, then a PanelHead for each panel, and those of
// `lengths_at`, `scales_at`, `order_at` and `input_scales_at` that it needs.
// A cell's strips, which have a word of 32 bits for each of the panel's rows, are dealt to the planes in turn.
// Strip i holds:
//
// - at 4 bits, eight columns as nibbles, the first four in the bytes' low halves;
// - at 8 bits of our own, four columns, each as WEIGHT_ZERO plus the weight;
// - at 8 bits as stored, signed bytes that widen to the strips 2i and 2i + 1 of bfloat16. In each half of the strip,
//   those for the first come first;
// - at 16 bits, two columns, which `pair_up` would put in word i. In float16 each half of a strip has the first column
//   of its rows and then the second, since that is what `load_halves` reads;
// - at 32 bits, column i.
//
// Planes are read side by side, since a core gets half as much again from many streams of memory as from one.
#pragma once

#include "couple.h"
#include "rotation.h"

#define PANEL (2 * LANES)
#define STRIP_BYTES (4 * PANEL)
#define NUM_PLANES 16

// A sum of products wraps around where it outgrows its lane. By the Cauchy-Schwarz inequality it is at most the product
// of its weights' and its activations' lengths. At 16 bits a group's are scaled to fit, rounding included.
#define WEIGHTS_LENGTH 65536
#define ROW_LENGTH 32700
// With SHORT_SUMS, the 16 bytes that SPAN strips have in half a word share a sum of 16 bits, where their lengths allow.
// Trained weights and their activations are often too long for that, and then half as many share one: a second tier.
#define SPAN 8
#define NUM_TIERS 2

// What a nibble stands for, plus LEVEL_ZERO, unless it is an INTEGER. Ours ascend, and round a normal distribution
// with the least error. They are not symmetric, so that the sign of a group's scale chooses between two grids. Those
// of MINIFLOAT are twice e2m1's.
#define LEVEL_ZERO 64
#define UP(level) (LEVEL_ZERO + level)
#define DOWN(level) (LEVEL_ZERO - level)
#define EIGHT(f, a, b, c, d, e, g, h, i) f(a), f(b), f(c), f(d), f(e), f(g), f(h), f(i)
static const uint8_t LEVELS[][16] = {
    [ROTATED] = {EIGHT(DOWN, 30, 23, 18, 14, 11, 8, 5, 2), EIGHT(UP, 1, 4, 7, 10, 13, 17, 22, 28)},
    [MINIFLOAT] = {EIGHT(UP, 0, 1, 2, 3, 4, 6, 8, 12), EIGHT(DOWN, 0, 1, 2, 3, 4, 6, 8, 12)},
};
#define LARGEST_ROTATED_LEVEL 30

typedef struct {
    float scales[PANEL], biases[PANEL];
    float gains[PANEL];  // powers of two that bring 16-bit weights to the size of int16, or for e4m3 an addend
} PanelHead;

typedef enum {
    NIBBLES,
    FINE_NIBBLES,  // with more than one run in a cell
    SHORT_BYTES,  // the results of BYTES, from short sums in the cells where those fit
    BYTES,
    WIDENED_PAIRS,   // PAIRS, from 8-bit weights as stored
    PAIRS,           // 16-bit weights and the rows are multiplied as int16
    BFLOAT16_PAIRS,  // or as bfloat16, where the CPU can
    FLOATS,
} Arithmetic;

INLINE Arithmetic arithmetic_of(const Matrix *matrix) {
    if (matrix->bits == 16) return HAS_BFLOAT16 && matrix->format == BFLOAT16 ? BFLOAT16_PAIRS : PAIRS;
    if (matrix->bits == 8) return matrix->code != ROTATED ? WIDENED_PAIRS : SHORT_SUMS ? SHORT_BYTES : BYTES;
    if (matrix->bits == 32) return FLOATS;
    return matrix->scale_width % GROUP || matrix->code == MINIFLOAT ? FINE_NIBBLES : NIBBLES;
}

// The byte that a nibble of weight 0 turns into. Integers need no table.
INLINE int level_zero(Code code) { return code == INTEGER ? 8 : LEVEL_ZERO; }

INLINE int is_nibbles(Arithmetic arithmetic) { return arithmetic <= FINE_NIBBLES; }
INLINE int has_scales(Arithmetic arithmetic) { return is_nibbles(arithmetic) || arithmetic == WIDENED_PAIRS; }

// A run is columns of a cell that share a scale. With e2m1's levels, the short sums of a whole cell could wrap.
#define SHORTEST_RUN 16
INLINE int run_width(const Matrix *matrix) {
    int longest = arithmetic_of(matrix) == FINE_NIBBLES ? GROUP / 2 : GROUP;
    return smaller(matrix->scale_width & -matrix->scale_width, longest);
}

INLINE int num_columns(const Matrix *matrix) { return matrix->num_inputs + matrix->num_gaps; }
INLINE int num_groups(const Matrix *matrix) { return divide_up(num_columns(matrix), GROUP); }
INLINE int panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }
INLINE int num_panels(const Matrix *matrix) { return divide_up(matrix->num_outputs, panel_outputs(matrix)); }
INLINE int num_planes(const Matrix *matrix) { return matrix->bits == 4 ? NUM_PLANES / 2 : NUM_PLANES; }
INLINE int part_strips(Arithmetic arithmetic) { return arithmetic < PAIRS ? 1 : arithmetic == FLOATS ? 4 : 2; }
INLINE int part_bytes(const Matrix *matrix) { return part_strips(arithmetic_of(matrix)) * STRIP_BYTES; }

// Planes whose size is a round number would all fall into the same sets of the caches, so those get a gap. Experts
// are small and many: the wide one would add a twentieth to their memory.
INLINE size_t plane_bytes(const Matrix *matrix) {
    size_t size = (size_t)num_panels(matrix) * num_groups(matrix) * part_bytes(matrix);
    return size + (size % 32768 == 0 && !matrix->is_expert ? 17 * 256 : size % 1024 == 0 && size > 4096 ? 256 : 0);
}

// A panel's parts follow each other from here in the first plane.
INLINE uint8_t *cells_at(const Matrix *matrix, int panel) {
    return matrix->data + (size_t)panel * num_groups(matrix) * part_bytes(matrix);
}

INLINE PanelHead *head_at(const Matrix *matrix, int panel) {
    return (PanelHead *)(matrix->data + num_planes(matrix) * plane_bytes(matrix)) + panel;
}

// For each cell of a panel and each tier, the greatest `span_length` among its rows. Only SHORT_BYTES has these.
INLINE uint16_t *lengths_at(const Matrix *matrix, int panel) {
    int count = arithmetic_of(matrix) == SHORT_BYTES ? num_groups(matrix) * NUM_TIERS : 0;
    return (uint16_t *)head_at(matrix, num_panels(matrix)) + (size_t)panel * count;
}

INLINE int scale_bytes(const Matrix *matrix) { return PANEL * (format_bytes(matrix->format) + matrix->has_zeros); }

// For each `scale_width` columns, the scales of the panel's rows and then their zero points. scales.h has their order.
INLINE uint8_t *scales_at(const Matrix *matrix, int panel) {
    size_t count = matrix->scale_width ? divide_up(num_groups(matrix) * GROUP, matrix->scale_width) : 0;
    return (uint8_t *)lengths_at(matrix, num_panels(matrix)) + panel * count * scale_bytes(matrix);
}

// For each column, its input or -1.
INLINE int32_t *order_at(const Matrix *matrix) { return (int32_t *)scales_at(matrix, num_panels(matrix)); }

// For each column of whole groups, what multiplies it before the rotation.
INLINE float *input_scales_at(const Matrix *matrix) {
    return (float *)(order_at(matrix) + (matrix->is_reordered ? num_columns(matrix) : 0));
}

// Whether rows that were prepared for a matrix of the same format would not do.
INLINE int has_own_inputs(const Matrix *matrix) { return matrix->is_reordered || matrix->has_input_scales; }

// The greatest length among those values of a group that share a short sum, in the order of `to_nearest_bytes`.
INLINE float span_length(const Floats x[GROUP_VECTORS], int tier) {
    Floats longest = splat(0);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 4) {
        Floats squares = x[v] * x[v];
        UNROLLED for (int i = 1; i < 4; i++) squares = multiply_add(x[v + i], x[v + i], squares);
        squares += swap_lanes(squares, 1);
        if (!tier) squares += swap_lanes(squares, 4);
        longest = maximum(longest, squares);
    }
    return __builtin_sqrtf(largest(longest));
}

// A whole number that such a length stays below when its values are rounded, each by up to a half.
INLINE int rounded_length(float length) { return length < 1000 ? (int)length + 3 : 1000; }

INLINE float length_of(const Floats x[GROUP_VECTORS]) {
    Floats squares = x[0] * x[0];
    UNROLLED for (int i = 1; i < GROUP_VECTORS; i++) squares = multiply_add(x[i], x[i], squares);
    return __builtin_sqrtf(total(squares));
}

// Word i gets the nearest int16 to lane i of each, times the gain. Adding this number leaves it in the lowest bits.
INLINE Ints pair_up(Floats first, Floats second, Floats gain) {
    Floats shifter = splat(0x1.8p23f);
    return join_halves((Ints)multiply_add(first, gain, shifter), (Ints)multiply_add(second, gain, shifter));
}
