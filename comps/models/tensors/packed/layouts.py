"""Where each format keeps a module's codes, scales and zero points."""

from dataclasses import dataclass, replace

from ...files.header import FLOATS
from ...quantisation.scheme import Scheme
from ..shards import Shards
from .grid import Grid

_WORDS, _FP8 = ("I32",), ("F8_E4M3",)


@dataclass(frozen=True)
class Layout:
    codes: Grid
    scales: Grid
    zeros: Grid | None = None
    groups: Grid | None = None
    factor: Grid | None = None
    """A scale for the whole tensor."""

    divides: bool = False
    """Whether the weights are divided by it."""

    @property
    def grids(self) -> list[Grid]:
        return [grid for grid in (self.codes, self.scales, self.zeros, self.groups, self.factor) if grid]


def layout_of(shards: Shards, weight: str, shape: tuple[int, int], scheme: Scheme, transposed: bool) -> Layout:
    """It names the tensors that must be there, and of the others those that are."""
    (height, width), (down, across) = shape, scheme.block
    blocks = (-(-height // (down or height)), -(-width // (across or width)))
    if scheme.layout in ("awq", "gptq", "gptq_v2"):
        module = weight.removesuffix(".weight")
        layout, groups = _awq_or_gptq(module, shape, blocks, scheme), f"{module}.g_idx"
    else:
        of_weight = _floats if scheme.is_float else _integers
        layout, groups = of_weight(shards, weight, shape, blocks, scheme), f"{weight}_g_idx"
    if transposed:
        codes, scales = (replace(grid, transposed=True) for grid in (layout.codes, layout.scales))
        layout = replace(
            layout, codes=codes, scales=scales, zeros=layout.zeros and replace(layout.zeros, transposed=True)
        )
    if scheme.act_order or groups in shards:
        return replace(layout, groups=Grid(groups, ("I32", "I64"), (width, 1)))
    return layout


def _awq_or_gptq(module: str, shape: tuple[int, int], blocks: tuple[int, int], scheme: Scheme) -> Layout:
    is_awq, lacks_ones = scheme.layout == "awq", scheme.layout == "gptq" and not scheme.symmetric
    return Layout(
        Grid(f"{module}.qweight", _WORDS, shape, True, scheme.bits, axis=0 if is_awq else 1, interleaved=is_awq),
        Grid(f"{module}.scales", FLOATS, blocks, True),
        Grid(f"{module}.qzeros", _WORDS, blocks, True, scheme.bits, axis=0, interleaved=is_awq, lacks_ones=lacks_ones),
    )


def _integers(shards: Shards, weight: str, shape: tuple[int, int], blocks: tuple[int, int], scheme: Scheme) -> Layout:
    codes, zeros = Grid(f"{weight}_packed", _WORDS, shape, bits=scheme.bits), None
    if codes.name not in shards:
        codes = Grid(weight, ("I8",), shape)
    if (name := f"{weight}_zero_point") in shards or not scheme.symmetric:
        is_packed = shards[name].dtype in _WORDS  # older versions left them unpacked beside packed codes
        zeros = Grid(name, _WORDS, blocks, bits=scheme.bits, axis=0) if is_packed else Grid(name, ("I8",), blocks)
    return Layout(codes, Grid(f"{weight}_scale", FLOATS, blocks), zeros)


def _floats(shards: Shards, weight: str, shape: tuple[int, int], blocks: tuple[int, int], scheme: Scheme) -> Layout:
    name = f"{weight}_zero_point"
    zeros = Grid(name, _FP8 + FLOATS, blocks) if name in shards else None
    if scheme.bits == 8:
        names = [f"{weight}_scale", f"{weight}_scale_inv"]  # both multiply
        usual = names[scheme.layout == "fp8" and scheme.block[1] > 0]
        scales = Grid(next(filter(shards.__contains__, names), usual), FLOATS, blocks)
        return Layout(Grid(weight, _FP8, shape), scales, zeros)
    divides = scheme.layout == "compressed-tensors"
    codes, factor = (f"{weight}_packed", f"{weight}_global_scale") if divides else (weight, f"{weight}_scale_2")
    return Layout(
        Grid(codes, ("U8",), shape, bits=4),
        Grid(f"{weight}_scale", _FP8, blocks),
        zeros,
        factor=Grid(factor, FLOATS, (1, 1)),
        divides=divides,
    )
