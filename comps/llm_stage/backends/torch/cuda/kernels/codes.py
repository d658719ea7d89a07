"""From packed words to the numbers that they stand for, with bit operations: a GPU's conversions are far slower.

Words come in pairs, as uint32, so that each operation makes two 16-bit floats.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _ones(kind: tl.dtype) -> int:
    """The bits of the power of two from which a type counts in ones."""
    bits: int = (kind.exponent_bias + kind.fp_mantissa_width) << kind.fp_mantissa_width
    return bits


@triton.jit
def _minifloats(
    packed: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr, COPIES: tl.constexpr
) -> tl.tensor:
    """Moves the bits of e2m1 or e4m3 to where a 16-bit type has them. `_unbiased` is then due."""
    PLACE: tl.constexpr = TYPE.fp_mantissa_width - (1 if BITS == 4 else 3)
    sizes = packed << (PLACE - SHIFT) if PLACE >= SHIFT else packed >> (SHIFT - PLACE)
    signs = packed << (16 - BITS - SHIFT)
    return (sizes & ((2 ** (BITS - 1) - 1) << PLACE) * COPIES) | (signs & 0x8000 * COPIES)


@triton.jit
def _unbiased(values: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return values * tl.full([], 2.0 ** (values.dtype.exponent_bias - (1 if BITS == 4 else 7)), values.dtype)


@triton.jit
def _halves(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(TYPE, bitcast=True)


@triton.jit
def _plane(
    pairs: tl.tensor, zeros: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = 4 if CODE == "int4" or CODE == "fp4" else 8
    if CODE == "fp4" or CODE == "fp8":
        values = _unbiased(_halves(_minifloats(pairs, PLANE * BITS, BITS, TYPE, 0x10001), TYPE), BITS)
    elif TYPE.fp_mantissa_width < BITS:  # 128 and the low seven bits, less 128 if the eighth is set and else 256
        codes = pairs >> PLANE * BITS
        values = _halves((codes & 0x7F007F) | 0x43004300, TYPE) - _halves((codes & 0x800080) ^ 0x43804380, TYPE)
        if zeros is not None:
            values -= (zeros.to(tl.float32) - 128).to(TYPE)
    else:
        codes = (pairs >> PLANE * BITS) & (2**BITS - 1) * 0x10001
        if zeros is None:
            raised = codes | _ones(TYPE) * 0x10001
        else:
            raised = codes + (_ones(TYPE) + 2**BITS - zeros.to(tl.uint32)) * 0x10001
        OFFSET: tl.constexpr = 2**TYPE.fp_mantissa_width + (2 ** (BITS - 1) if zeros is None else 2**BITS)
        values = _halves(raised, TYPE) - tl.full([], OFFSET, TYPE)
    return values


@triton.jit
def levels(
    pairs: tl.tensor, zeros: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Planes side by side, less each row's zero point. Every float type holds the result exactly."""
    if COUNT > 1:
        low = levels(pairs, zeros, FIRST, COUNT // 2, CODE, TYPE)
        high = levels(pairs, zeros, FIRST + COUNT // 2, COUNT // 2, CODE, TYPE)
        values = tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 2 * low.shape[1])
    else:
        values = _plane(pairs, zeros, FIRST, CODE, TYPE if TYPE.primitive_bitwidth == 16 else tl.float16).to(TYPE)
    return values


@triton.jit
def widened(scales: tl.tensor) -> tl.tensor:
    """To float32. Bytes are e4m3, which GPUs before sm_89 cannot convert."""
    if scales.dtype == tl.uint8:
        scales = _unbiased(_minifloats(scales.to(tl.uint16), 0, 8, tl.float16, 1).to(tl.float16, bitcast=True), 8)
    return scales.to(tl.float32)
