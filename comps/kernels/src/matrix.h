// Packed weights. Rows come in panels of PANEL, and a cell is one panel's part of one group of columns.
//
// A matrix is several planes, each with a part of every cell, and then a PanelHead for each panel. A part is one or
// more strips, which have a word of 32 bits for each of the panel's rows. Strip i of a cell holds:
//
// - at 4 bits, eight columns as indices into LEVELS, the first four in the bytes' low halves. A last strip, in a plane
//   of its own, has each row's factor;
// - at 8 bits, four columns, each as WEIGHT_ZERO plus the weight;
// - at 16 bits, two columns, which `pair_up` would put in word i. In float16 each half of a strip has the first column
//   of its rows and then the second, since that is what `load_halves` reads;
// - at 32 bits, column i.
//
// Planes are read side by side, since a core gets half as much again from many streams of memory as from one.
#pragma once

#include "pool.h"
#include "rotation.h"

#define PANEL (2 * LANES)
#define STRIP_BYTES (4 * PANEL)
#define NUM_PLANES 16
#define FACTOR_PLANE (GROUP / 8)

// Sums of products wrap around where they outgrow their lane. By the Cauchy-Schwarz inequality none can, since the
// weights and the activations that share a sum are scaled to lengths whose product fits, rounding included.
#define WEIGHT_PAIRS_LENGTH 65536  // of a group at 16 bits, whose sum has 32
#define ROW_PAIRS_LENGTH 32700
#define SPAN 4  // with SHORT_SUMS, the strips of 8-bit weights that go into one sum of 16 bits
#define WEIGHT_SPAN_LENGTH 179
#define ROW_SPAN_LENGTH 182

// WEIGHT_ZERO plus and minus the levels that round a normal distribution with the least error.
#define EIGHT_LEVELS(sign)                                                                                  \
    WEIGHT_ZERO sign 6, WEIGHT_ZERO sign 18, WEIGHT_ZERO sign 31, WEIGHT_ZERO sign 44, WEIGHT_ZERO sign 58, \
        WEIGHT_ZERO sign 75, WEIGHT_ZERO sign 96, WEIGHT_ZERO sign 127
static const uint8_t LEVELS[16] = {EIGHT_LEVELS(+), EIGHT_LEVELS(-)};

typedef struct {
    float scales[PANEL], biases[PANEL];
    float gains[PANEL];  // powers of two that bring 16-bit weights to the size of int16
} PanelHead;

typedef enum {
    NIBBLES,
    BYTES,
    PAIRS,           // 16-bit weights and the rows are multiplied as int16
    BFLOAT16_PAIRS,  // or as bfloat16, where the CPU can
    FLOATS,
} Arithmetic;

INLINE Arithmetic arithmetic_of(const Matrix *matrix) {
    if (matrix->bits == 16) return HAS_BFLOAT16 && matrix->format == BFLOAT16 ? BFLOAT16_PAIRS : PAIRS;
    return matrix->bits == 4 ? NIBBLES : matrix->bits == 8 ? BYTES : FLOATS;
}

INLINE int num_groups(const Matrix *matrix) { return divide_up(matrix->num_inputs, GROUP); }
INLINE int panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }
INLINE int num_panels(const Matrix *matrix) { return divide_up(matrix->num_outputs, panel_outputs(matrix)); }
INLINE int num_planes(const Matrix *matrix) { return matrix->bits == 4 ? FACTOR_PLANE + 1 : NUM_PLANES; }
INLINE int part_bytes(const Matrix *matrix) { return divide_up(matrix->bits, 8) * STRIP_BYTES; }

// Planes whose size is a round number would all fall into the same sets of the caches, so those get a gap.
INLINE size_t plane_bytes(const Matrix *matrix) {
    size_t size = (size_t)num_panels(matrix) * num_groups(matrix) * part_bytes(matrix);
    return size + (size % 32768 == 0 ? 17 * 256 : size % 1024 == 0 && size > 4096 ? 256 : 0);
}

// A panel's parts follow each other from here in the first plane.
INLINE uint8_t *cells_at(const Matrix *matrix, int panel) {
    return matrix->data + (size_t)panel * num_groups(matrix) * part_bytes(matrix);
}

INLINE PanelHead *head_at(const Matrix *matrix, int panel) {
    return (PanelHead *)(matrix->data + num_planes(matrix) * plane_bytes(matrix)) + panel;
}

INLINE float length_of(const Floats x[GROUP_VECTORS]) {
    Floats squares = x[0] * x[0];
    UNROLLED for (int i = 1; i < GROUP_VECTORS; i++) squares = multiply_add(x[i], x[i], squares);
    return __builtin_sqrtf(total(squares));
}

// The greatest length among those of a group's values that share a sum of 16 bits, once `to_nearest_bytes` has put them
// in its order. Without such sums it is 0.
INLINE float span_length(const Floats x[GROUP_VECTORS]) {
    Floats longest = splat(0);
#if SHORT_SUMS
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 4) {
        Floats squares = x[v] * x[v];
        UNROLLED for (int i = 1; i < 4; i++) squares = multiply_add(x[v + i], x[v + i], squares);
        squares += swap_lanes(squares, 1);
        if (SPAN == 8) squares += swap_lanes(squares, 4);
        longest = maximum(longest, squares);
    }
#endif
    return __builtin_sqrtf(largest(longest));
}

// The whole number that the largest of some values is scaled to.
INLINE float top_level(float peak, float limit, float length, float length_limit) {
    return length * limit > peak * length_limit ? (int)(peak * length_limit / length) : limit;
}

// Word i gets the nearest int16 to lane i of each, times the gain. Adding this number leaves it in the lowest bits.
INLINE Ints pair_up(Floats first, Floats second, Floats gain) {
    Floats shifter = splat(0x1.8p23f);
    return join_halves((Ints)multiply_add(first, gain, shifter), (Ints)multiply_add(second, gain, shifter));
}
