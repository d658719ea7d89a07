"""Turns named weights into the matrices and norms that the kernels read."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np

from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, ffi
from ...kernels.library import FORMATS, Kernels
from ..ops import Linear, Norm

Storage = Literal["stored", "float32", "bfloat16", "float16", "int8", "int4"]
"""What a matrix is held as. A narrower type than the stored one rounds it."""

_VALUES_PER_READ = 1 << 20
_BITS = {"int8": 8, "int4": 4}


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read_rows(self, name: str, rows: range) -> Array:
        """A stretch of the first axis, as stored."""


class Packer:
    """What it hands out points into memory that it and the kernels hold."""

    def __init__(self, kernels: Kernels, weights: Weights, storage: Callable[[Linear], Storage]) -> None:
        self._kernels, self._weights, self._storage = kernels, weights, storage
        self._vectors: list[Pointer] = []
        self._matrices: list[tuple[Pointer, Linear, np.dtype[Any] | None]] = []

    def norm(self, norm: Norm | None, width: int) -> dict[str, Pointer]:
        """A part that it lacks stays NULL."""
        if norm is None:
            return {}
        parts = {}
        for name, shape in norm.spec.shapes(norm.module, width).items():
            if self._weights.shape(name) != shape:
                raise ValueError(f"{name} of shape {self._weights.shape(name)} does not fit {width} values")
            values = self._weights.read_rows(name, range(width)).astype(np.float32)
            parts[name.rpartition(".")[2]] = ffi.from_buffer("float[]", values)
        self._vectors += parts.values()
        return parts

    def matrix(self, linear: Linear, num_inputs: int, gated: bool = False) -> Pointer:
        """It has no data until `pack`."""
        shapes = [self._weights.shape(f"{module}.weight") for module in linear.modules]
        if any(shape[1:] != (num_inputs,) for shape in shapes):
            raise ValueError(f"{', '.join(linear.modules)} of shapes {shapes} do not fit {num_inputs} inputs")
        num_outputs = shapes[0][0] if gated else sum(shape[0] for shape in shapes)
        matrix = ffi.new("Matrix *", {"num_outputs": num_outputs, "num_inputs": num_inputs, "gated": gated})
        if (storage := self._storage(linear)) in _BITS:
            matrix.bits, dtype = _BITS[storage], None
        else:
            dtype = self._stored_dtype(linear) if storage == "stored" else np.dtype(storage)
            matrix.bits, matrix.format = 8 * dtype.itemsize, FORMATS[dtype]
        self._matrices.append((matrix, linear, dtype))
        return matrix

    def pack(self) -> int:
        """Lays the matrices out in the order of their use, and fills them. Returns the bytes of all weights."""
        num_bytes = self._kernels.place([matrix for matrix, _, _ in self._matrices])
        for matrix, linear, dtype in self._matrices:
            self._fill(matrix, linear, dtype)
        del self._weights  # which may be whole tensors in memory
        return num_bytes + sum(map(ffi.sizeof, self._vectors))

    def _stored_dtype(self, linear: Linear) -> np.dtype[Any]:
        """Only float32 holds a mixture of types."""
        dtypes = {self._weights.read_rows(f"{module}.weight", range(1)).dtype for module in linear.modules}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def _fill(self, matrix: Pointer, linear: Linear, dtype: np.dtype[Any] | None) -> None:
        """Reads a block of rows at a time, so that loading needs little more memory than its result."""
        weights, step, done = self._weights, max(_VALUES_PER_READ // matrix.num_inputs, 64), 0
        for module in linear.modules:
            name, vectors = f"{module}.weight", (f"{module}.bias", f"{module}.scale")
            height = weights.shape(name)[0]
            for start in range(0, height, step):
                rows = range(start, min(start + step, height))
                biases, scales = (weights.read_rows(vector, rows) if vector in weights else None for vector in vectors)
                block = np.asarray(weights.read_rows(name, rows), dtype)
                self._kernels.pack(matrix, done + start, block, biases, scales)
            done += height
