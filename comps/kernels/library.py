"""Loads a build of the kernels. Its calls release the GIL."""

import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..common.errors import VlmeshError
from ..common.rpc.tensors import BFLOAT16, Array
from . import REBUILD, instruction_set, library_path, unavailable
from .api import SOURCES, Pointer, constants, ffi
from .memory import reserve

FORMATS = {
    np.dtype(np.float32): constants.FLOAT32,
    np.dtype(np.float16): constants.FLOAT16,
    BFLOAT16: constants.BFLOAT16,
}
SCALE_FORMATS = FORMATS | {np.dtype(ml_dtypes.float8_e4m3fn): constants.FLOAT8}


@functools.cache
def _load(name: str) -> Any:
    try:
        # cffi would unload it at exit, under the threads of a pool.
        library = ffi.dlopen(str(library_path(name)), ffi.RTLD_NODELETE)
        checksum = library.source_checksum()
    except (OSError, AttributeError) as error:
        raise VlmeshError(f"the native kernels cannot be loaded ({error}); {REBUILD}") from None
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]")))
    if zlib.crc32(sources) != checksum:
        raise VlmeshError(f"the native kernels were built from other sources than those in {SOURCES}; {REBUILD}")
    return library


class Kernels:
    """The library, a pool of threads, and the memory of the matrices placed with it. One thread at a time may call."""

    def __init__(self, num_threads: int) -> None:
        if not (name := instruction_set()):
            raise VlmeshError(unavailable())
        self.library = _load(name)
        self.build = name, self.library.source_checksum()
        """Kernels that agree in this lay matrices out alike."""
        self.pool = self.library.pool_new(max(num_threads, 1))
        if not self.pool:
            raise VlmeshError(f"{num_threads} threads cannot be started")
        # Not at exit, when another thread may be in the middle of a call.
        weakref.finalize(self, self.library.pool_free, self.pool).atexit = False
        self._regions: list[Array] = []

    def place(self, matrices: Sequence[Pointer]) -> Array:
        """Gives them zeroed memory, which lasts as long as this object, and returns it."""
        self._regions.append(reserve(self.size_of(matrices)))
        self.point(matrices, self._regions[-1])
        return self._regions[-1]

    def size_of(self, matrices: Sequence[Pointer]) -> int:
        return sum(map(self.library.matrix_bytes, matrices))

    def point(self, matrices: Sequence[Pointer], memory: Array) -> None:
        """Has them lie in this memory, one after the other. The caller keeps it alive. Any thread may call."""
        if len(memory) != self.size_of(matrices):
            raise ValueError(f"the matrices take {self.size_of(matrices)} bytes, and not {len(memory)}")
        address = ffi.from_buffer("uint8_t[]", memory)
        for matrix in matrices:
            matrix.data = address
            address += self.library.matrix_bytes(matrix)

    def scale_columns(self, matrix: Pointer, scales: Array) -> None:
        """Of a placed matrix, before `pack`. Its products change only in how they are rounded."""
        if not (matrix.data and matrix.has_input_scales) or scales.shape != (matrix.num_inputs,):
            raise ValueError(f"the matrix has no place for column scales of shape {scales.shape}")
        self.library.matrix_scale_columns(matrix, ffi.from_buffer("float[]", np.ascontiguousarray(scales, np.float32)))

    def pack(
        self, matrix: Pointer, first_row: int, weights: Array, biases: Array | None = None, scales: Array | None = None
    ) -> None:
        """Puts [rows, inputs] weights into a placed matrix. A gated one has all its gates' rows first.

        A row's scale multiplies its results, bias included.
        """
        vectors = _row_vectors(matrix, first_row, weights, biases, scales)
        dtype = weights.dtype if weights.dtype in FORMATS and matrix.bits != 32 else np.dtype(np.float32)
        if matrix.code != constants.ROTATED or (matrix.bits == 16 and FORMATS[dtype] != matrix.format):
            raise ValueError(f"the matrix cannot hold {weights.dtype} weights as they are")
        data = _bytes_of(np.asarray(weights, dtype))
        self.library.matrix_pack(self.pool, matrix, first_row, len(weights), data, FORMATS[dtype], *vectors)

    def pack_quantised(
        self,
        matrix: Pointer,
        first_row: int,
        codes: Array,
        scales: Array,
        zeros: Array | None,
        order: Array | None,
        biases: Array | None,
        factors: Array | None,
    ) -> None:
        """Puts stored rows into a placed matrix, as they are. `Quantised` in api.h describes the arrays."""
        vectors = _row_vectors(matrix, first_row, codes, biases, factors)
        num_columns = matrix.num_inputs + matrix.num_gaps
        fits = matrix.code != constants.ROTATED and SCALE_FORMATS.get(scales.dtype) == matrix.format
        fits &= len(scales) == len(codes) and (scales.shape[1] - 1) * matrix.scale_width < num_columns
        fits &= not matrix.has_zeros if zeros is None else bool(matrix.has_zeros) and zeros.shape == scales.shape
        fits &= not matrix.is_reordered if order is None else len(order) == num_columns and order.max() < codes.shape[1]
        if not fits:
            raise ValueError(f"the matrix cannot hold {scales.dtype} scales of shape {scales.shape} with these codes")
        fields = {  # they keep their arrays alive
            "codes": _bytes_of(np.asarray(codes, np.uint8)),
            "scales": _bytes_of(scales),
            "zeros": ffi.NULL if zeros is None else _bytes_of(np.asarray(zeros, np.uint8)),
            "order": ffi.NULL if order is None else ffi.from_buffer("int32_t[]", np.ascontiguousarray(order, np.int32)),
        }
        rows = ffi.new("Quantised *", {"num_scales": scales.shape[1], **fields})
        self.library.matrix_pack_quantised(self.pool, matrix, first_row, len(codes), rows, *vectors)


def _bytes_of(values: Array) -> Pointer:
    return ffi.from_buffer("uint8_t[]", np.ascontiguousarray(values).view(np.uint8))  # bfloat16 gives no buffer


def _row_vectors(
    matrix: Pointer, first_row: int, rows: Array, biases: Array | None, scales: Array | None
) -> list[Pointer]:
    """Checks that the rows have a place in the matrix, and gives their biases and scales."""
    count, width = rows.shape
    fits = width == matrix.num_inputs and 0 <= first_row <= matrix.num_outputs * (1 + matrix.gated) - count
    if not matrix.data or not fits or any(v is not None and v.shape != (count,) for v in (biases, scales)):
        raise ValueError(f"the matrix has no place for weights of shape {rows.shape} at row {first_row}")
    vectors = np.zeros(count) if biases is None else biases, np.ones(count) if scales is None else scales
    return [ffi.from_buffer("float[]", np.ascontiguousarray(vector, np.float32)) for vector in vectors]
