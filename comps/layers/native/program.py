"""A recorded list of operations with its weights and memory, ready to run."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ...common.errors import BadInputError
from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, ffi
from ...kernels.library import Kernels
from ...kernels.memory import CACHE_LINE, RowBuffer, reserve
from ..ops import FurtherOps
from .buffers import assign_buffers, lifetimes
from .low_ranks import Factors, LowRankPacker
from .operations import Operation, Value
from .packing import ColumnScales, Filler, Matrices, Packer, Storage, Weights
from .recorder import Recorder
from .step import Step

_NO_STEP = Step()


class Program:
    """Runs what `build` does to rows of the given width. One thread at a time may call those of one `Kernels`."""

    _buffers: Pointer
    _whole: dict[int, RowBuffer]

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        width: int,
        build: Callable[[FurtherOps[Value], Value], Value],
        storage: Callable[[str], Storage],
        kv_bits: Literal[8, 16] = 16,
        fill: Filler = Matrices.fill,
        adapters: Sequence[Factors] = (),
        column_scales: ColumnScales | None = None,
    ) -> None:
        self._kernels, self._packer, self._width = kernels, Packer(kernels, weights, storage, column_scales), width
        low_ranks = LowRankPacker(kernels, weights, adapters)
        recorder = Recorder(self._packer, low_ranks, lambda head_dim: kernels.library.kv_page_bytes(head_dim, kv_bits))
        first = Value(width)
        last = build(recorder, first)
        self.weight_bytes, self._terms = self._packer.pack(fill) + low_ranks.num_bytes, low_ranks.kept
        self.unit_bytes, self._needs = recorder.unit_bytes, recorder.needs
        self._struct = ffi.new("Program *", {"cache_bits": kv_bits, "num_adapters": len(adapters)})
        self._describe(recorder.operations, first, last)
        self._scratch = ffi.new("Scratch *")
        weakref.finalize(self, kernels.library.scratch_free, self._scratch).atexit = False

    def allocate(self, *counts: int) -> None:
        """Makes so many blocks, window's blocks and states, as far as counts are given."""
        self.stores: list[Array] = []
        for store, size, count in zip(self._struct.stores, self.unit_bytes, counts, strict=False):
            self.stores.append(reserve(count * size + CACHE_LINE))  # the kernels read whole vectors
            store.data, store.unit_bytes, store.num_units = ffi.from_buffer("uint8_t[]", self.stores[-1]), size, count

    def __call__(
        self, rows: Array, step: Step = _NO_STEP, wanted: list[int] | None = None, is_followed: bool = False
    ) -> Array:
        """From float32 rows to float32 rows, which the next call may overwrite. All rows are one tile.

        If only some rows are `wanted`, the others still fill the KV cache and the states, but their results mean
        nothing. If it `is_followed` at once by another call, the threads stay awake for that.
        """
        if rows.shape[1:] != (self._width,):
            raise BadInputError(f"rows of shape {rows.shape} are not {self._width} wide")
        arrays = {number: buffer.take(len(rows)) for number, buffer in self._whole.items()}
        for number, array in arrays.items():
            self._buffers[number].data = ffi.from_buffer("float[]", array)
        arrays[self._first][:] = rows
        fields = self._needs.fields_of(step, len(rows))
        if wanted is not None and len(set(wanted)) < len(rows):
            is_wanted = np.zeros(len(rows), np.uint8)
            is_wanted[wanted] = True
            fields["is_wanted"] = ffi.from_buffer("uint8_t[]", is_wanted)
        struct = ffi.new("Step *", {"num_rows": len(rows), "is_followed": is_followed, **fields})
        outcome = self._kernels.library.program_run(self._kernels.pool, self._struct, self._scratch, struct)
        if outcome < 0:
            raise MemoryError
        if not outcome:
            raise BadInputError("the step names a row, a KV block, a state or an adapter that does not exist")
        return arrays[self._last]

    def release(self) -> None:
        """Gives back the memory that calls have needed. Their results stay as they are."""
        self._whole = {number: RowBuffer(self._buffers[number].width) for number in self._whole}
        self._kernels.library.scratch_free(self._scratch)

    def _describe(self, operations: list[Operation], first: Value, last: Value) -> None:
        """Gives the kernels' structure its buffers, its operations and its tail."""
        buffer_of, struct = assign_buffers(operations, first, last), self._struct
        numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffer_of.values()))}
        self._whole = {number: RowBuffer(buffer.width) for buffer, number in numbers.items() if buffer.is_whole}
        self._first, self._last = numbers[buffer_of[first]], numbers[buffer_of[last]]
        self._buffers = ffi.new("Buffer[]", [vars(buffer) for buffer in numbers])
        struct.buffers, struct.num_buffers = self._buffers, len(self._buffers)

        def placed(value: Value) -> dict[str, Any]:
            return {"buffer": self._buffers + numbers[buffer_of[value]], "width": value.width}

        self._operations = ffi.new("Operation[]", len(operations))
        for index, (kind, values, fields) in enumerate(operations):
            self._operations[index] = {"kind": kind, **{role: placed(v) for role, v in values.items()}, **fields}
        struct.operations, struct.num_operations = self._operations, len(operations)

        tail = max((index + 1 for index, operation in enumerate(operations) if operation.affects_other_rows), default=0)
        carried = [placed(v) for v, (born, dies) in lifetimes(operations, first, last).items() if born < tail <= dies]
        self._carried = ffi.new("Value[]", carried)
        struct.first_of_tail, struct.result = tail, placed(last)
        struct.carried, struct.num_carried = self._carried, len(carried)
