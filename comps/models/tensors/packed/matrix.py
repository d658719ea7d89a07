"""A quantised matrix on disk, or a stack of them. Types and shapes are checked at once, and values as they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ....common.errors import VlmeshError
from ....common.rpc.tensors import Array
from ...layer_spec import Shape
from ...quantisation.scheme import Quantisation, Scheme
from ...quantisation.tensor_names import tensors_of
from ..quantised_matrix import MIDDLE, Code, QuantisedMatrix
from ..shards import Shards
from .grid import Grid
from .layouts import Layout, layout_of

_CODES: dict[tuple[int, bool], Code] = {(4, False): "int4", (8, False): "int8", (4, True): "fp4", (8, True): "fp8"}


@dataclass(frozen=True)
class PackedMatrix:
    shards: Shards
    scheme: Scheme
    layout: Layout

    @classmethod
    def find(
        cls, shards: Shards, settings: Quantisation, name: str, aliases: Sequence[str], shape: Shape, transposed: bool
    ) -> "PackedMatrix":
        """By the first of the settings' schemes that the tensors fit. `shape` is that of the weight as stored."""
        tensors, errors = tensors_of(name, shards), list[VlmeshError]()
        if len(shape) != (2 if name.endswith(".weight") else 3):
            raise VlmeshError(f"tensor {tensors[0]} is quantised, which only a linear layer's matrix may be")
        height, width = shape[-2:][:: -1 if transposed else 1]
        for scheme in settings.candidates([alias.removesuffix(".weight") for alias in aliases]):
            try:
                layout = layout_of(shards, name, (height, width), scheme, transposed)
                implied_by = f"{settings.file} ({settings.method}: {scheme}) implies"
                for grid in layout.grids:
                    grid.check(shards, shape[:-2], implied_by)
                used = {grid.name for grid in layout.grids}
                if spare := [other for other in tensors if other not in used and other != f"{name}_shape"]:
                    raise VlmeshError(f"unexpected tensor {spare[0]}: {settings.method} ({scheme}) has no such tensor")
                return cls(shards, scheme, layout)
            except VlmeshError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        raise VlmeshError(f"tensor {tensors[0]} is quantised, but {settings.file} quantises no weights")

    @property
    def code(self) -> Code:
        return _CODES[self.scheme.bits, self.scheme.is_float]

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.codes.shape

    @property
    def form(self) -> object:
        """Matrices of one form differ only in their values."""
        return self.scheme, self.shards[self.layout.scales.name].dtype

    def stored_bytes(self) -> Iterator[bytes]:
        """All that decides the weights."""
        yield repr(self.scheme).encode()
        for grid in self.layout.grids:
            yield from self.shards.stored_bytes(grid.name)

    def read(self, rows: range, columns: range, expert: int = 0) -> QuantisedMatrix:
        groups = self._groups(expert)[columns.start : columns.stop]
        scales, zeros = self._for_rows(self.layout.scales, expert, rows), self._zeros(expert, rows)
        _require(np.isfinite(scales.astype(np.float32)).all(), self.layout.scales, "holds scales that are no numbers")
        if len(columns) < self.shape[1]:
            kept, groups = np.unique(groups, return_inverse=True)
            scales, zeros = scales.take(kept, 1), None if zeros is None else zeros.take(kept, 1)
        codes = self._unsigned(self.layout.codes, self.layout.codes.read(self.shards, expert, rows, columns))
        if self.code == "fp8":  # of either sign, the highest code is NaN
            is_finite = codes.max(initial=0) < 0xFF and codes.view(np.int8).max(initial=0) < 0x7F
            _require(is_finite, self.layout.codes, "holds weights that are no numbers")
        factors = self._factors(expert, len(rows))
        return QuantisedMatrix(self.code, codes, groups.astype(np.int32), scales, zeros, factors)

    def _for_rows(self, grid: Grid, expert: int, rows: range) -> Array:
        """A block's scales or zero points are repeated for each of its rows."""
        height = self.scheme.block[0] or self.shape[0]
        blocks = range(rows.start // height, -(-rows.stop // height))
        values = grid.read(self.shards, expert, blocks, range(grid.shape[1]))
        return values if height == 1 else values[np.arange(rows.start, rows.stop) // height - blocks.start]

    def _groups(self, expert: int) -> Array:
        width, grid = self.shape[1], self.layout.groups
        plain: Array = np.arange(width) // (self.scheme.block[1] or width)
        if grid is None:
            return plain
        groups, count = self.shards.read(grid.name).reshape(-1, width)[expert], self.layout.scales.shape[1]
        if not self.scheme.act_order and groups.min() == groups.max() in (0, -1):  # it was never filled in
            return plain
        _require(groups.min() >= 0 and groups.max() < count, grid, f"names a group outside 0 to {count - 1}")
        is_even = np.array_equal(np.bincount(groups), np.bincount(plain))
        _require(is_even, grid, f"does not form groups of {self.scheme.block[1] or width}")
        return np.asarray(groups)

    def _zeros(self, expert: int, rows: range) -> Array | None:
        if (grid := self.layout.zeros) is None:
            return None
        zeros = self._for_rows(grid, expert, rows)
        if self.scheme.is_float:
            _require(not zeros.astype(np.float32).any(), grid, "holds zero points, which floats cannot have")
            return None
        zeros = self._unsigned(grid, zeros)
        if not self.scheme.symmetric:
            return zeros
        # Whichever of GPTQ's two forms the settings name: Qwen3.5's name the first and have the second.
        stored = (MIDDLE[self.code], MIDDLE[self.code] - self.scheme.layout.startswith("gptq"))
        _require(zeros.min() == zeros.max() in stored, grid, f"is not that of symmetric {self.scheme.layout} weights")
        return None

    def _unsigned(self, grid: Grid, values: Array) -> Array:
        """Signed codes and their zero points are moved up alike, which leaves each weight as it is."""
        codes = values.view(np.uint8)
        if values.dtype == np.int8:
            codes += MIDDLE[self.code]
            _require(int(codes.max(initial=0)) < 1 << self.scheme.bits, grid, f"holds values beyond {self.code}")
        return codes

    def _factors(self, expert: int, num_rows: int) -> Array | None:
        if (grid := self.layout.factor) is None:
            return None
        factor = float(self.shards.read(grid.name).reshape(-1)[expert])
        _require(np.isfinite(factor) and (factor != 0 or not self.layout.divides), grid, f"is {factor}")
        return np.full(num_rows, 1 / factor if self.layout.divides else factor, np.float32)


def _require(holds: bool | np.bool_, grid: Grid, fault: str) -> None:
    if not holds:
        raise VlmeshError(f"tensor {grid.name} {fault}")
