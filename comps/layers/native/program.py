"""A recorded list of operations with its weights and memory, ready to run."""

import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from ...common.errors import BadInputError
from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, ffi
from ...kernels.library import Kernels
from ...kernels.memory import CACHE_LINE, RowBuffer, reserve
from ..ops import Linear, Ops
from .buffers import assign_buffers
from .packing import Packer, Storage, Weights
from .recorder import Recorder, Value


class Step(NamedTuple):
    """Where rows that see their past stand in their sequences. The fields are those of a stage's Batch."""

    cos: Array
    sin: Array
    num_past: Array
    row_starts: Array
    block_ids: Array
    block_starts: Array


class Program:
    """Runs what `build` does to rows of the given width. One thread at a time may call those of one `Kernels`."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        width: int,
        build: Callable[[Ops[Value], Value], Value],
        storage: Callable[[Linear], Storage],
        kv_bits: Literal[8, 16] = 16,
    ) -> None:
        self._kernels, self._packer, self._width = kernels, Packer(kernels, weights, storage), width
        recorder = Recorder(self._packer, lambda head_dim: kernels.library.kv_page_bytes(head_dim, kv_bits))
        first = Value(width)
        last = build(recorder, first)
        self.weight_bytes = self._packer.pack()
        self.block_bytes = recorder.block_bytes
        self._rope_widths = recorder.rope_widths

        buffer_of = assign_buffers(recorder.operations, first, last)
        numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffer_of.values()))}
        self._whole = {number: RowBuffer(buffer.width) for buffer, number in numbers.items() if buffer.is_whole}
        self._first, self._last = numbers[buffer_of[first]], numbers[buffer_of[last]]
        self._buffers = ffi.new("Buffer[]", [vars(buffer) for buffer in numbers])
        self._operations = ffi.new("Operation[]", len(recorder.operations))
        for index, (kind, source, target, fields) in enumerate(recorder.operations):
            ends = [{"buffer": self._buffers + numbers[buffer_of[v]], "width": v.width} for v in (source, target)]
            self._operations[index] = {"kind": kind, "source": ends[0], "target": ends[1], **fields}
        self._struct = ffi.new("Program *", {"block_bytes": self.block_bytes, "cache_bits": kv_bits})
        self._struct.operations, self._struct.num_operations = self._operations, len(self._operations)
        self._struct.buffers, self._struct.num_buffers = self._buffers, len(self._buffers)
        self._scratch = kernels.library.scratch_new(kernels.pool, self._struct)
        if not self._scratch:
            raise MemoryError
        weakref.finalize(self, kernels.library.scratch_free, self._scratch).atexit = False

    def allocate(self, num_blocks: int) -> None:
        """Makes the KV pool, for attention that sees the past."""
        self._cache = reserve(num_blocks * self.block_bytes + CACHE_LINE)  # the kernels read whole vectors
        self._struct.cache, self._struct.num_blocks = ffi.from_buffer("uint8_t[]", self._cache), num_blocks

    def __call__(
        self, rows: Array, step: Step | None = None, wanted: list[int] | None = None, is_followed: bool = False
    ) -> Array:
        """From float32 rows to float32 rows, which the next call may overwrite. All rows are one tile.

        If only some rows are `wanted`, the others still fill the KV cache, but their results mean nothing.
        If it `is_followed` at once by another call, the threads stay awake for that.
        """
        if rows.shape[1:] != (self._width,):
            raise BadInputError(f"rows of shape {rows.shape} are not {self._width} wide")
        arrays = {number: buffer.take(len(rows)) for number, buffer in self._whole.items()}
        for number, array in arrays.items():
            self._buffers[number].data = ffi.from_buffer("float[]", array)
        arrays[self._first][:] = rows
        fields = self._step_fields(step, len(rows)) if self._rope_widths else {}  # which keep their arrays alive
        if wanted is not None and len(set(wanted)) < len(rows):
            is_wanted = np.zeros(len(rows), np.uint8)
            is_wanted[wanted] = True
            fields["is_wanted"] = ffi.from_buffer("uint8_t[]", is_wanted)
        struct = ffi.new("Step *", {"num_rows": len(rows), "is_followed": is_followed, **fields})
        outcome = self._kernels.library.program_run(self._kernels.pool, self._struct, self._scratch, struct)
        if outcome < 0:
            raise MemoryError
        if not outcome:
            raise BadInputError("the step names a row or a KV block that does not exist")
        return arrays[self._last]

    def _step_fields(self, step: Step | None, num_rows: int) -> dict[str, Pointer]:
        if step is None:
            raise ValueError("rows that see their past need a step")
        if not (
            all(step.cos.shape == step.sin.shape == (num_rows, width) for width in self._rope_widths)
            and len(step.row_starts) == len(step.block_starts) == len(step.num_past) + 1
        ):
            raise BadInputError("the step's arrays do not agree in size")
        fields: dict[str, Pointer] = {"num_chunks": len(step.num_past), "num_block_ids": len(step.block_ids)}
        for name, array in zip(step._fields, step, strict=True):
            kind, dtype = ("float[]", np.float32) if name in ("cos", "sin") else ("int32_t[]", np.int32)
            fields[name] = ffi.from_buffer(kind, np.ascontiguousarray(array, dtype))
        return fields
