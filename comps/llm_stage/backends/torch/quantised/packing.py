"""Packs codes on the device that will hold them, a block of rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .....common.rpc.tensors import Array
from .....layers.in_torch import to_tensor
from .....models.tensors.quantised_matrix import BITS, MIDDLE, Code, QuantisedMatrix
from .columns import arrange
from .packed import WORD_BITS, PackedMatrix


class Block(NamedTuple):
    """Rows of a `QuantisedMatrix`, on any device."""

    code: Code
    groups: Array
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    factors: Tensor | None = None

    @classmethod
    def of(cls, matrix: QuantisedMatrix) -> "Block":
        arrays = (matrix.codes, matrix.scales, matrix.zeros, matrix.factors)
        codes, scales, zeros, factors = (None if array is None else _tensor(array) for array in arrays)
        assert codes is not None and scales is not None
        return cls(matrix.code, matrix.groups, codes, scales, zeros, factors)

    def is_like(self, other: "Block") -> bool:
        """Whether they can be rows of one matrix."""
        return self.code == other.code and np.array_equal(self.groups, other.groups)


def _tensor(array: Array) -> Tensor:
    array = np.require(array, requirements=["C", "W"])
    return (
        to_tensor(array.view(np.uint8)).view(torch.float8_e4m3fn) if "float8" in array.dtype.name else to_tensor(array)
    )


class Packer:
    """Several threads may `put` at once."""

    def __init__(self, samples: Sequence[Sequence[Block]], num_rows: int, device: torch.device) -> None:
        """`samples` has a row of each expert of each module."""
        stack, blocks = [block.groups for block in samples[0]], [block for module in samples for block in module]
        code, count = blocks[0].code, len(stack)
        self._planes = WORD_BITS // BITS[code]
        columns, types = arrange(stack, self._planes), {block.scales.dtype for block in blocks}
        sources = None if columns.sources is None else torch.from_numpy(columns.sources).to(device)
        self._is_padding = None if sources is None else sources < 0

        def full(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.full((count, *shape), value, dtype=dtype, device=device)

        by_group = (max(block.scales.shape[1] for block in blocks), num_rows)
        self.matrix = PackedMatrix(
            code,
            columns.run,
            len(stack[0]),
            words=full(0, torch.int16, columns.groups.shape[1] // self._planes, num_rows, columns.width),
            groups=torch.from_numpy(columns.groups).to(device),
            scales=full(0, types.pop() if len(types) == 1 else torch.float32, *by_group),
            zeros=full(MIDDLE[code], torch.uint8, *by_group) if any(b.zeros is not None for b in blocks) else None,
            factors=full(1, torch.float32, num_rows) if any(b.factors is not None for b in blocks) else None,
            sources=None if sources is None else sources.clamp_min(0),
        )

    def put(self, block: Block, first_row: int, expert: int = 0) -> None:
        matrix, rows = self.matrix, slice(first_row, first_row + len(block.codes))
        device, (_, num_steps, _, width) = matrix.words.device, matrix.words.shape
        for target, source in ((matrix.scales, block.scales), (matrix.zeros, block.zeros)):
            if target is not None and source is not None:
                target[expert, : source.shape[1], rows] = source.to(device).T
        if matrix.factors is not None and block.factors is not None:
            matrix.factors[expert, rows] = block.factors.to(device)

        codes = matrix.inputs(block.codes.to(device), expert)
        if self._is_padding is None:
            codes = functional.pad(codes, (0, num_steps * self._planes * width - codes.shape[1]))
        else:
            groups = matrix.groups[expert].repeat_interleave(width)
            nothing = MIDDLE[matrix.code] if matrix.zeros is None else matrix.zeros[expert, groups, rows].T
            codes = torch.where(self._is_padding[expert], nothing, codes)
        planes, words = codes.unflatten(1, (num_steps, -1, width)).transpose(0, 1), matrix.words[expert, :, rows]
        for number, plane in enumerate(planes.unbind(2)):
            words |= plane.to(torch.int16) << number * BITS[matrix.code]
