"""CUDA graphs for small steps, where launching the kernels one by one takes longer than running them.

A graph has fixed shapes, so a step's tables are padded to the next of a few sizes. Contexts of any length fit, since
they are only numbers in the tables. All graphs read the same three tensors: tables, hidden states and side rows.
"""

import contextlib
import gc
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...base import BackendConfig, Batch
from ..transfers import side_stream, upload, upload_into
from .tables import Layout, Room, TableMaker, Tables
from .tasks import MAX_SHORT_ROWS

ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)

_MAX_BLOCK_IDS = 1 << 20

Work = Callable[[], object]
Recorder = Callable[[Work, Work], Work]
"""From a function to one that repeats its work on the same tensors. It may run only the second, a rehearsal."""

Run = Callable[[Tables, Tensor, Tensor], Tensor]
"""From the tables, the side rows and the hidden states to the layers' result."""


def reason_for_eager(config: BackendConfig) -> str:
    """Empty if CUDA graphs may be used."""
    if config.enforce_eager:
        return "--enforce-eager"
    if config.num_offloaded_layers:  # their copies take far longer than any launch
        return "offloaded layers"
    return ""


class CudaRecorder:
    """Its graphs share their working memory, since they run one at a time and leave nothing in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = side_stream(device, "captures")
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work, rehearsal: Work) -> Work:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(main)
        collects = gc.isenabled()
        gc.disable()  # freeing an earlier graph in the middle of a capture would void it
        try:
            with torch.cuda.stream(self._stream):
                rehearsal()  # cuBLAS's set-up for this stream cannot be captured
                self._stream.synchronize()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # which would hide the cause
                        self._end(graph)
                    raise
                self._end(graph)
        finally:
            if collects:
                gc.enable()
            main.wait_stream(self._stream)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """After a void capture torch 2.11 takes it to be still going on, and so never frees a KV pool again."""
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # a later torch has done it
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            raise


class Graphs:
    def __init__(self, maker: TableMaker, batch: Batch, x: Tensor) -> None:
        """Takes the widths from any small step."""
        self._maker, most = maker, ROW_COUNTS[-1]
        self._rows = x.new_zeros(most, x.shape[1])
        self._side = x.new_zeros(most, 0 if batch.side is None else batch.side.shape[1])
        size = len(maker.pack(batch, Room(most, has_prompts=True))[0]) + _MAX_BLOCK_IDS
        self._packed = x.new_zeros(size, dtype=torch.int32)
        self._replays: dict[Room, Work] = {}

    def capture(self, record: Recorder, batch: Batch, x: Tensor, run: Run, rehearse: Run) -> None:
        """Captures the size that this step takes."""
        room = self._room(batch)
        assert room
        tables = self._maker.unpack(self._packed, self._load(batch, x, room))
        side, rows = self._side[: room.num_rows], self._rows[: room.num_rows]
        self._replays[room] = record(lambda: rows.copy_(run(tables, side, rows)), lambda: rehearse(tables, side, rows))

    def run(self, batch: Batch, x: Tensor) -> Tensor | None:
        """The result is valid until the next call. None if no graph fits, which all ranks find alike."""
        if (room := self._room(batch)) is None or room not in self._replays:
            return None
        self._load(batch, x, room)
        self._replays[room]()
        return self._rows[: len(x)]

    def _room(self, batch: Batch) -> Room | None:
        """Images differ in size and number, so a step with cross-attention to any has no fixed shape."""
        num_rows, num_block_ids = len(batch.cos), len(batch.block_ids) + len(batch.window_block_ids)
        if batch.views or batch.new_images or num_rows > ROW_COUNTS[-1] or num_block_ids > _MAX_BLOCK_IDS:
            return None
        has_prompts = bool(np.diff(batch.row_starts).max() > MAX_SHORT_ROWS)
        return Room(next(count for count in ROW_COUNTS if count >= num_rows), has_prompts)

    def _load(self, batch: Batch, x: Tensor, room: Room) -> Layout:
        packed, layout = self._maker.pack(batch, room)
        upload_into(self._packed[: len(packed)], packed)
        self._rows[: len(x)] = x
        self._rows[len(x) : room.num_rows].zero_()  # else padding would be fed its own results, until they overflow
        if batch.side is not None:
            self._side[: len(x)] = upload(batch.side, x.device)
            self._side[len(x) : room.num_rows].zero_()
        return layout
