// A couple is two vectors of numbers in any format, laid out so that they widen to floats in few instructions.
#pragma once

#include "pool.h"
#include "simd.h"

#define COUPLE (2 * LANES)

INLINE int format_bytes(Format format) { return format == FLOAT32 ? 4 : format == FLOAT8 ? 1 : 2; }

// Where the vectors take turns, a word has a number of each. Else the second follows the first.
INLINE int in_turns(int index) { return index % LANES * 2 + index / LANES; }
INLINE int place_in_couple(int index, Format format) { return format >= BFLOAT16 ? in_turns(index) : index; }

INLINE void load_couple(Floats to[2], const uint8_t *from, Format format) {
    if (format == FLOAT16) {
        to[0] = load_halves(from), to[1] = load_halves(from + 2 * LANES);
    } else if (format == BFLOAT16) {
        Words pairs = (Words)load_ints(from);
        to[0] = (Floats)(pairs << 16), to[1] = (Floats)(pairs & 0xffff0000);
    } else if (format == FLOAT8) {
        load_float8(to, from);
        to[0] *= FLOAT8_UNIT, to[1] *= FLOAT8_UNIT;
    } else {
        to[0] = load((const float *)from), to[1] = load((const float *)from + LANES);
    }
}
