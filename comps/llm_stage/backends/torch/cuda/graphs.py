"""CUDA graphs for small steps, where launching the kernels one by one takes longer than running them.

A graph has fixed shapes, so a step's tables are padded to the next of a few sizes. Contexts of any length fit, since
they are only numbers in the tables. All graphs read the same two tensors.
"""

import gc
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...base import BackendConfig, Batch
from ..transfers import side_stream, upload_into
from .tables import MAX_SHORT_ROWS, Room, TableMaker, Tables

ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)

_MAX_BLOCK_IDS = 1 << 20

Recorder = Callable[[Callable[[], object]], Callable[[], object]]
"""From a function to one that repeats its work on the same tensors."""


def reason_for_eager(config: BackendConfig) -> str:
    """Empty if CUDA graphs may be used."""
    if config.enforce_eager:
        return "--enforce-eager"
    if config.num_offloaded_layers:  # their copies take far longer than any launch
        return "offloaded layers"
    if len(config.devices) > 1:  # a rank whose capture failed would leave the others waiting in a collective
        return "tensor parallelism"
    return ""


class CudaRecorder:
    """Its graphs share their working memory, since they run one at a time and leave nothing in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = side_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], object]) -> Callable[[], object]:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(main)
        collects = gc.isenabled()
        gc.disable()  # freeing an earlier graph in the middle of a capture would void it
        try:
            with torch.cuda.stream(self._stream):
                work()  # compiling and cuBLAS's set-up cannot be captured
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
            main.wait_stream(self._stream)
        return graph.replay


class Graphs:
    def __init__(self, maker: TableMaker, like: Tensor) -> None:
        """`like` is any hidden states."""
        self._maker = maker
        self._rows = like.new_zeros(ROW_COUNTS[-1], like.shape[1])
        size = maker.size(maker.room_for(ROW_COUNTS[-1], has_prompts=True)) + _MAX_BLOCK_IDS
        self._packed = like.new_zeros(size, dtype=torch.int32)
        self._replays: dict[Room, Callable[[], object]] = {}

    def capture(self, record: Recorder, batch: Batch, run: Callable[[Tables, Tensor], Tensor]) -> None:
        """Captures the size that this step takes."""
        room = self._room(batch)
        assert room
        self._load(batch, room)
        rows, tables = self._rows[: room.num_rows], self._maker.unpack(self._packed, room)
        self._replays[room] = record(lambda: rows.copy_(run(tables, rows)))

    def run(self, batch: Batch, x: Tensor) -> Tensor | None:
        """The result is valid until the next call. None if no graph fits."""
        if (room := self._room(batch)) is None or room not in self._replays:
            return None
        self._load(batch, room)
        rows = self._rows[: len(x)].copy_(x)
        self._replays[room]()
        return rows

    def _room(self, batch: Batch) -> Room | None:
        """Images differ in size and number, so a step that attends to any has no fixed shape."""
        num_rows = len(batch.cos)
        if batch.views or batch.new_images or num_rows > ROW_COUNTS[-1] or len(batch.block_ids) > _MAX_BLOCK_IDS:
            return None
        has_prompts = bool(np.diff(batch.row_starts).max() > MAX_SHORT_ROWS)
        return self._maker.room_for(next(count for count in ROW_COUNTS if count >= num_rows), has_prompts)

    def _load(self, batch: Batch, room: Room) -> None:
        packed, _ = self._maker.pack(batch, room)
        upload_into(self._packed[: len(packed)], packed)
