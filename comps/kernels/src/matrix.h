// Packed weights. A matrix is a run of panels, each with the weights of PANEL rows in the order that they are read.
//
// A panel is a PanelHead and then its groups of columns. At 8 bits a group is [GROUP / 4][PANEL][4] bytes, each
// WEIGHT_ZERO plus a weight. At 4 bits it is [GROUP / 8][PANEL][4] bytes, whose low halves hold four columns and whose
// high halves the next four, as indices into LEVELS, followed by [PANEL] float16 factors.
#pragma once

#include "pool.h"
#include "rotation.h"

#define PANEL (2 * LANES)
#define WEIGHT_ZERO 128

// WEIGHT_ZERO plus and minus the levels that round a normal distribution with the least error.
static const uint8_t LEVELS[16] = {134, 146, 159, 172, 186, 203, 224, 255, 122, 110, 97, 84, 70, 53, 32, 1};

typedef struct {
    float scales[PANEL], biases[PANEL];
} PanelHead;

typedef struct {
    uint8_t *data;  // zeros before it is packed
    int32_t num_outputs, num_inputs, bits;
    int32_t gated;  // if so, each output has two rows: its gate in a panel's first half, and its value in the second
} Matrix;

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } Format;

INLINE int group_bytes(int bits) { return bits == 8 ? PANEL * GROUP : PANEL * (GROUP / 2 + 2); }
INLINE int num_groups(const Matrix *matrix) { return divide_up(matrix->num_inputs, GROUP); }
INLINE int panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }
INLINE int num_panels(const Matrix *matrix) { return divide_up(matrix->num_outputs, panel_outputs(matrix)); }

INLINE size_t panel_bytes(const Matrix *matrix) {
    return sizeof(PanelHead) + (size_t)num_groups(matrix) * group_bytes(matrix->bits);
}

INLINE uint8_t *panel_at(const Matrix *matrix, int index) { return matrix->data + index * panel_bytes(matrix); }

EXPORT size_t matrix_bytes(const Matrix *matrix);

// Packs [count][num_inputs] weights and their biases, if any, as the rows from `first` on. In a gated matrix all the
// gates' rows come first.
EXPORT void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                        const float *biases);
