"""Quantised matrices as a device holds them. The kernels and plain torch read the same tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .....models.tensors.quantised_matrix import BITS, LEVELS, MIDDLE, Code

WORD_BITS = 16


@dataclass(frozen=True)
class PackedMatrix:
    """A `QuantisedMatrix` with its columns as `arrange` puts them. Each tensor's first axis is that of the experts."""

    code: Code
    run: int
    num_inputs: int
    words: Tensor
    """int16 [experts, steps, rows, width]. A step is 2 or 4 planes, whose codes share its words, the first lowest.

    So neighbouring rows lie together, and one shift and one mask get a plane.
    """

    groups: Tensor
    """int32 [experts, planes]."""

    scales: Tensor
    """[experts, groups, rows] in their stored type."""

    zeros: Tensor | None
    """uint8, likewise."""

    factors: Tensor | None
    """float32 [experts, rows]."""

    sources: Tensor | None
    """int32 [experts, columns]: the input that each column multiplies. Padding has input 0 and weights of 0."""

    input_scales: Tensor | None = None
    """[inputs], which multiply them. A stack of experts has none."""

    @property
    def num_rows(self) -> int:
        return self.words.shape[2]

    @property
    def num_columns(self) -> int:
        return self.num_inputs if self.sources is None else self.sources.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def inputs(self, x: Tensor, expert: int = 0) -> Tensor:
        """As its columns take them."""
        x = x if self.input_scales is None else x * self.input_scales
        return x if self.sources is None else x.index_select(1, self.sources[expert])

    def dequantised(self, rows: slice, expert: int = 0) -> Tensor:
        """float32 [rows, columns]."""
        bits, groups, words = BITS[self.code], self.groups[expert], self.words[expert, :, rows]
        shifts = torch.arange(0, WORD_BITS, bits, dtype=words.dtype, device=words.device)
        codes = (words.transpose(0, 1).contiguous()[:, :, None] >> shifts[:, None]).bitwise_and_((1 << bits) - 1)
        codes = codes.flatten(1, 2)
        if self.code in ("fp4", "fp8"):
            weights = _levels(self.code, words.device).index_select(0, codes.flatten().int()).view(codes.shape)
        else:
            zeros = MIDDLE[self.code] if self.zeros is None else self.zeros[expert, groups, rows].T[..., None].float()
            weights = codes.float().sub_(zeros)
        scales = self.scales[expert, :, rows].float()
        if self.factors is not None:
            scales = scales * self.factors[expert, rows]
        return weights.mul_(scales[groups].T[..., None]).flatten(1)[:, : self.num_columns]


Matrix = Tensor | PackedMatrix


@dataclass(frozen=True)
class Packed:
    """The weight of modules that are multiplied together, of which some are quantised."""

    parts: tuple[Matrix, ...]
    """Their outputs lie side by side. Modules that are alike share a part."""


Weight = Tensor | Packed


def parts_of(weight: Weight) -> tuple[Matrix, ...]:
    return weight.parts if isinstance(weight, Packed) else (weight,)


def num_outputs(matrix: Matrix) -> int:
    return matrix.num_rows if isinstance(matrix, PackedMatrix) else matrix.shape[-2]


def tensors_of(weight: Weight) -> Iterator[Tensor]:
    for part in parts_of(weight):
        yield from part.tensors.values() if isinstance(part, PackedMatrix) else [part]


def mapped(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """With each tensor changed, in the order of `tensors_of`."""

    def of_part(part: Matrix) -> Matrix:
        if isinstance(part, Tensor):
            return change(part)
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in part.tensors.items()}
        return dataclasses.replace(part, **changed)

    return Packed(tuple(map(of_part, weight.parts))) if isinstance(weight, Packed) else change(weight)


@functools.cache
def _levels(code: Code, device: torch.device) -> Tensor:
    return torch.from_numpy(LEVELS[code]).to(device)
