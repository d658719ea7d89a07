"""Turns named weights into the matrices and vectors that the kernels read."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, constants, ffi
from ...kernels.library import FORMATS, Kernels
from ...kernels.memory import reserve
from ...models.tensors.quantised_matrix import QuantisedMatrix
from ..ops import Linear, Norm
from .quantised import Coding, coding_of, pack_quantised

Storage = Literal["stored", "float32", "bfloat16", "float16", "int8", "int4"]
"""What a module's matrix is held as. A narrower type than the stored one rounds it.

A module that the checkpoint has quantised stays as it is, unless this is float32.
"""

ColumnScales = Callable[[Sequence[str], int | None], Array]
"""For modules that are rounded as one matrix, and their expert. A column with a larger scale is rounded more finely."""

_VALUES_PER_READ = 1 << 20
_ROUNDED = {"int8": {"bits": 8}, "int4": {"bits": 4, "scale_width": constants.GROUP, "format": constants.BFLOAT16}}
_SHAPE = [name for name, _ in ffi.typeof("Matrix").fields if name != "data"]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read_rows(self, name: str, rows: range) -> Array:
        """A stretch of the first axis, as stored."""


class ExpertWeights(Weights, Protocol):
    def read_expert(self, name: str, number: int) -> Array:
        """One matrix of a stack, as stored."""


@runtime_checkable
class QuantisedWeights(Protocol):
    def is_quantised(self, name: str) -> bool: ...

    def samples(self, name: str) -> list[QuantisedMatrix]: ...

    def read_quantised(self, name: str, rows: range | None = None, expert: int | None = None) -> QuantisedMatrix: ...


class _Unfilled(NamedTuple):
    matrix: Pointer
    linear: Linear
    dtype: np.dtype[Any] | None
    """None below 16 bits."""

    column_scales: ColumnScales | None
    expert: int | None = None
    owner: Pointer = None
    """The array that an expert's matrix lies in, which must last as long."""


class Matrices:
    """Some that follow each other in `memory`, which is zeros until they are filled."""

    def __init__(self, kernels: Kernels, weights: Weights, unfilled: list[_Unfilled], memory: Array) -> None:
        self._kernels, self._weights, self._unfilled, self.memory = kernels, weights, unfilled, memory

    @property
    def layout(self) -> object:
        """All that decides their bytes, besides the weights."""
        firsts = (each for each in self._unfilled if not each.expert)
        matrices = [(each.linear.modules, *(getattr(each.matrix, name) for name in _SHAPE)) for each in firsts]
        return self._kernels.build, matrices, len(self.memory)

    def by_layer(self) -> dict[str, "Matrices"]:
        """By the first two words of their modules' names, as in layers.3 or head."""
        layers, start = {}, 0
        for name, group in itertools.groupby(self._unfilled, _layer_of):
            unfilled = list(group)
            end = start + self._kernels.size_of([each.matrix for each in unfilled])
            layers[name], start = Matrices(self._kernels, self._weights, unfilled, self.memory[start:end]), end
        return layers

    def fill(self) -> None:
        for unfilled in self._unfilled:
            self._fill(unfilled)

    def point_at(self, packed: Array) -> None:
        """Has the kernels read them from other memory, which the caller keeps alive. Not during a call."""
        self._kernels.point([unfilled.matrix for unfilled in self._unfilled], packed)

    def packed_apart(self) -> Array:
        """What `fill` would put in `memory`, which stays untouched."""
        self.point_at(packed := reserve(len(self.memory)))
        try:
            self.fill()
        finally:
            self.point_at(self.memory)
        return packed

    def _fill(self, unfilled: _Unfilled) -> None:
        """Reads a block of rows at a time, so that loading needs little more memory than its result."""
        matrix, linear, dtype, column_scales, expert, _ = unfilled
        if column_scales and matrix.has_input_scales:
            self._kernels.scale_columns(matrix, column_scales(linear.modules, expert))
        weights, done = self._weights, 0
        for module in linear.modules:
            name, vectors = f"{module}.weight", (f"{module}.bias", f"{module}.scale")
            height = weights.shape(name)[-2]
            step = max(_VALUES_PER_READ // matrix.num_inputs, 64) if expert is None else height
            for start in range(0, height, step):
                rows = range(start, min(start + step, height))
                biases, scales = (weights.read_rows(vector, rows) if vector in weights else None for vector in vectors)
                if matrix.code == constants.ROTATED:
                    block = _read(weights, name, rows, expert)
                    self._kernels.pack(matrix, done + start, np.asarray(block, dtype), biases, scales)
                else:
                    stored = cast(QuantisedWeights, weights).read_quantised(name, rows, expert)
                    pack_quantised(self._kernels, matrix, done + start, stored, biases, scales)
            done += height


Filler = Callable[[Matrices], None]


def _read(weights: Weights, name: str, rows: range, expert: int | None) -> Array:
    """An expert is read whole."""
    return weights.read_rows(name, rows) if expert is None else cast(ExpertWeights, weights).read_expert(name, expert)


def _layer_of(unfilled: _Unfilled) -> str:
    return ".".join(unfilled.linear.modules[0].split(".")[:2])


class Packer:
    """What it hands out points into memory that it and the kernels hold."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        storage: Callable[[str], Storage],
        column_scales: ColumnScales | None = None,
    ) -> None:
        self._kernels, self._weights, self._storage, self._column_scales = kernels, weights, storage, column_scales
        self._vectors: list[Pointer] = []
        self._structs: list[Pointer] = []
        self._unfilled: list[_Unfilled] = []
        self._codings: dict[str, Coding] = {}

    def read(self, name: str, *shape: int) -> Array:
        """A small tensor, as float32."""
        if self._weights.shape(name) != shape:
            raise ValueError(f"{name} is of shape {self._weights.shape(name)} and not {shape}")
        return self._weights.read_rows(name, range(shape[0])).astype(np.float32)

    def keep(self, values: Array) -> Pointer:
        self._vectors.append(ffi.from_buffer("float[]", np.ascontiguousarray(values, np.float32)))
        return self._vectors[-1]

    def norm(self, norm: Norm | None, width: int) -> dict[str, Pointer]:
        """A part that it lacks stays NULL."""
        if norm is None:
            return {}
        parts = {name.rpartition(".")[2]: self.read(name, width) for name in norm.spec.shapes(norm.module, width)}
        parts["weight"] += norm.spec.plus_one
        return {part: self.keep(values) for part, values in parts.items()}

    def has_bounds(self, linear: Linear) -> bool:
        return any(f"{module}.bounds" in self._weights for module in linear.modules)

    def parts(self, linear: Linear) -> list[Linear]:
        """The runs of its modules that can be one matrix."""
        if self.has_bounds(linear):
            return [Linear((module,)) for module in linear.modules]
        return [Linear(tuple(modules)) for _, modules in itertools.groupby(linear.modules, self._held_as)]

    def matrix(self, linear: Linear, num_inputs: int, gated: bool = False) -> Pointer:
        """Of one of `parts`. It has no data until `pack`."""
        dtype = self._dtype(linear)
        self._structs.append(ffi.new("Matrix *", self._fields(linear, (), num_inputs, gated, dtype)))
        self._unfilled.append(_Unfilled(self._structs[-1], linear, dtype, self._column_scales))
        return self._structs[-1]

    def expert_matrices(self, linear: Linear, count: int, num_inputs: int, gated: bool = False) -> Pointer:
        """An array with such a matrix for each expert."""
        dtype = self._dtype(linear, expert=0)
        matrices = ffi.new("Matrix[]", [self._fields(linear, (count,), num_inputs, gated, dtype)] * count)
        self._structs.append(matrices)
        self._unfilled += [
            _Unfilled(matrices + expert, linear, dtype, self._column_scales, expert, matrices)
            for expert in range(count)
        ]
        return matrices

    def pack(self, fill: Filler) -> int:
        """Lays the matrices out in the order of their use, and has them filled. Returns the bytes of all weights."""
        memory = self._kernels.place([unfilled.matrix for unfilled in self._unfilled])
        fill(Matrices(self._kernels, self._weights, self._unfilled, memory))
        del self._weights, self._column_scales, self._unfilled, self._codings  # these may hold whole tensors in memory
        return len(memory) + sum(map(ffi.sizeof, self._vectors))

    def _held_as(self, module: str) -> Storage | Coding:
        weights, name, storage = self._weights, f"{module}.weight", self._storage(module)
        if storage == "float32" or not isinstance(weights, QuantisedWeights) or not weights.is_quantised(name):
            return storage
        if module not in self._codings:
            self._codings[module] = coding_of(weights.samples(name))
        return self._codings[module]

    def _dtype(self, linear: Linear, expert: int | None = None) -> np.dtype[Any] | None:
        """Only float32 holds a mixture of types."""
        if (held_as := self._held_as(linear.modules[0])) != "stored":
            return None if isinstance(held_as, Coding) or held_as in _ROUNDED else np.dtype(held_as)
        dtypes = {_read(self._weights, f"{module}.weight", range(1), expert).dtype for module in linear.modules}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def _fields(
        self, linear: Linear, stack: tuple[int, ...], num_inputs: int, gated: bool, dtype: np.dtype[Any] | None
    ) -> dict[str, int]:
        shapes = [self._weights.shape(f"{module}.weight") for module in linear.modules]
        if any((*shape[:-2], shape[-1]) != (*stack, num_inputs) for shape in shapes):
            raise ValueError(f"{', '.join(linear.modules)} of shapes {shapes} do not fit {num_inputs} inputs")
        heights = [shape[-2] for shape in shapes]
        fields = {"num_outputs": heights[0] if gated else sum(heights), "num_inputs": num_inputs, "gated": gated}
        fields["is_expert"] = bool(stack)
        if dtype is not None:
            return fields | {"bits": 8 * dtype.itemsize, "format": FORMATS[dtype]}
        held_as = self._held_as(linear.modules[0])
        if isinstance(held_as, Coding):
            return fields | held_as.fields
        return fields | _ROUNDED[held_as] | {"has_input_scales": bool(self._column_scales)}
