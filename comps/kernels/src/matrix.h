// Packed weights. Rows come in panels of PANEL, and a cell is one panel's part of one group of columns.
//
// A matrix is several planes, each with PANEL words of every cell, and then a PanelHead for each panel. At 8 bits, a
// word of plane i has columns 4i to 4i + 3 of one row, each as WEIGHT_ZERO plus the weight. At 4 bits it has eight
// columns as indices into LEVELS, the first four in the bytes' low halves, and a last plane has each row's factor.
//
// Planes are read side by side, since a core gets half as much again from many streams of memory as from one.
#pragma once

#include "pool.h"
#include "rotation.h"

#define PANEL (2 * LANES)
#define CELL_BYTES (4 * PANEL)  // in each plane
#define FACTOR_PLANE (GROUP / 8)

// WEIGHT_ZERO plus and minus the levels that round a normal distribution with the least error.
#define EIGHT_LEVELS(sign)                                                                                  \
    WEIGHT_ZERO sign 6, WEIGHT_ZERO sign 18, WEIGHT_ZERO sign 31, WEIGHT_ZERO sign 44, WEIGHT_ZERO sign 58, \
        WEIGHT_ZERO sign 75, WEIGHT_ZERO sign 96, WEIGHT_ZERO sign 127
static const uint8_t LEVELS[16] = {EIGHT_LEVELS(+), EIGHT_LEVELS(-)};

typedef struct {
    float scales[PANEL], biases[PANEL];
} PanelHead;

INLINE int num_groups(const Matrix *matrix) { return divide_up(matrix->num_inputs, GROUP); }
INLINE int panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }
INLINE int num_panels(const Matrix *matrix) { return divide_up(matrix->num_outputs, panel_outputs(matrix)); }
INLINE int num_planes(const Matrix *matrix) { return matrix->bits == 8 ? GROUP / 4 : FACTOR_PLANE + 1; }

// An odd number of cells, or the planes could all fall into the same sets of the cache.
INLINE size_t plane_bytes(const Matrix *matrix) {
    return ((size_t)num_panels(matrix) * num_groups(matrix) | 1) * CELL_BYTES;
}

// A panel's cells follow each other from here in the first plane.
INLINE uint8_t *cells_at(const Matrix *matrix, int panel) {
    return matrix->data + (size_t)panel * num_groups(matrix) * CELL_BYTES;
}

INLINE PanelHead *head_at(const Matrix *matrix, int panel) {
    return (PanelHead *)(matrix->data + num_planes(matrix) * plane_bytes(matrix)) + panel;
}
