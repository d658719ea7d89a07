// Lays out the codes, scales and zero points of a checkpoint, each as it is.
#include "packing.h"

INLINE int is_nan_float8(uint8_t code) { return (code & 0x7f) == 0x7f; }

// Gaps get a code that stands for a finite number.
static void read_codes(uint8_t codes[GROUP], const Packing *job, int row, int group) {
    const Matrix *matrix = job->matrix;
    const uint8_t *from = job->quantised->codes + (size_t)row * matrix->num_inputs;
    int count = smaller(num_columns(matrix) - group * GROUP, GROUP);
    memset(codes, 0, GROUP);
    if (!matrix->is_reordered) {
        memcpy(codes, from + group * GROUP, count);
        return;
    }
    const int32_t *order = job->quantised->order + group * GROUP;
    for (int i = 0; i < count; i++)
        if (order[i] >= 0) codes[i] = from[order[i]];
}

static void put_bytes(const Matrix *matrix, Place place, int group, const uint8_t codes[GROUP]) {
    const int lane = place.slot % LANES, flip = matrix->code == INTEGER ? 0x80 : 0;
    const size_t plane = plane_bytes(matrix);
    uint8_t *half = (uint8_t *)(first_word(matrix, place) - lane + group * PANEL);
    for (unsigned word = 0; word < GROUP / 2; word++) {
        uint8_t *to = half + word / 2 * plane + 2 * (word % 2 * LANES + lane);
        const uint8_t *from = codes + word / LANES * 2 * LANES + word % LANES;
        to[0] = from[0] ^ flip, to[1] = from[LANES] ^ flip;
    }
}

// Returns 1, or NaN for a scale that would not be read as such.
static float put_scales(const Packing *job, int row, Place place) {
    const Matrix *matrix = job->matrix;
    const Quantised *rows = job->quantised;
    float unit = 1;
    for (int i = 0; i < rows->num_scales; i++) {
        size_t index = (size_t)row * rows->num_scales + i;
        const uint8_t *scale = (const uint8_t *)rows->scales + index * format_bytes(matrix->format);
        int zero = matrix->has_zeros ? rows->zeros[index] - (1 << (matrix->bits - 1)) : 0;
        put_scale(matrix, place.panel, place.slot, i, scale, zero);
        if (matrix->format == FLOAT8 && is_nan_float8(*scale)) unit = NAN;
    }
    return unit;
}

float pack_codes(const Packing *job, int row, Place place) {
    const Matrix *matrix = job->matrix;
    float unit = put_scales(job, row, place), extent = 1;
    for (int group = 0; group < num_groups(matrix); group++) {
        _Alignas(uint32_t) uint8_t codes[GROUP];
        read_codes(codes, job, row, group);
        if (matrix->bits == 4) put_nibbles(matrix, place, group, (const uint32_t *)codes);
        else put_bytes(matrix, place, group, codes);
        if (matrix->bits == 4 || matrix->code == INTEGER) continue;
        Floats x[GROUP_VECTORS];
        for (int v = 0; v < GROUP_VECTORS; v += 2) load_float8(x + v, codes + v * LANES);
        for (int v = 0; v < GROUP_VECTORS; v++) x[v] *= FLOAT8_UNIT;
        extent = fmaxf(extent, extent_of(x));
        if (largest_magnitude(x) > 448) unit = NAN;  // beyond the largest number is only that code
    }
    if (matrix->code == INTEGER) return unit;
    if (matrix->bits == 4) return unit / 2;
    // Where `pair_up` multiplies, e4m3 only adds: many CPUs take long to multiply a subnormal number.
    float step = 1 / gain_for(extent);
    head_at(matrix, place.panel)->gains[place.slot] = step * (0x1.8p23f / FLOAT8_UNIT);
    return unit * step;
}
