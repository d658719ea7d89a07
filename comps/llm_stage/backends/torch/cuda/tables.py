"""Turns a step into the tables that the kernels read. They travel to the GPU as one array of int32."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .....common.rpc.tensors import Array
from .....models.layer_spec import Attention, DeltaNet, Shape
from ...base import Batch
from .adapter_tiles import adapter_tiles, most_tiles
from .kernels.attention import Tasks
from .kernels.cache import Places
from .kernels.delta import Chunks, tile_rows
from .tasks import AttentionPlanner, Gpu, Reach, delta_chunks, spread

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes

_Name = str | tuple[str, object]
Layout = dict[_Name, tuple[slice, Shape]]
"""Where each table lies in the array."""


class Room(NamedTuple):
    """Tables that are long enough for any such step, and always lie in the same places. Their padding is zeros."""

    num_rows: int
    has_prompts: bool


class Tables(NamedTuple):
    num_rows: Tensor
    """Of the rows that are no padding."""

    places: dict[bool, Places]
    """By whether a layer has a window."""

    tasks: dict[Reach, Tasks]
    chunks: Chunks | None
    adapter_tiles: Tensor


class TableMaker:
    def __init__(
        self,
        mixers: Collection[Attention | DeltaNet],
        block_size: int,
        dtype: torch.dtype,
        gpu: Gpu,
        num_adapters: int = 0,
    ) -> None:
        """For a stage with these mixers. `dtype` is the wider of the arithmetic's and the cache's."""
        attentions = [mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.sees == "past"]
        self._planners = {reach: AttentionPlanner(reach, dtype, gpu) for reach in map(Reach.of, attentions)}
        self._pools = {bool(reach.window) for reach in self._planners}
        self._ropes = {attention.rope_columns for attention in attentions}
        self._delta_rows = max((tile_rows(mixer) for mixer in mixers if isinstance(mixer, DeltaNet)), default=0)
        self._block_size, self._num_adapters = block_size, num_adapters

    def pack(self, batch: Batch, room: Room | None = None) -> tuple[Array, Layout]:
        """Without a room, the tables are as long as the step needs. The block ids come last, both pools' in a row."""
        tables, layout, end = self._tables(batch), Layout(), 0
        heights = self._heights(room) if room else {}
        for name, table in tables.items():
            height = heights.get(name, room.num_rows) if room else len(table)
            assert len(table) <= height, name
            size = height * math.prod(table.shape[1:])
            layout[name] = slice(end, end + size), (height, *table.shape[1:])
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        layout["block ids"] = slice(end, None), (-1,)
        packed = np.concatenate([np.zeros(end, np.int32), batch.block_ids, batch.window_block_ids])
        for name, table in tables.items():
            packed[layout[name][0]][: table.size] = table.ravel()
        return packed, layout

    def unpack(self, packed: Tensor, layout: Layout) -> Tables:
        own = {name: packed[place].view(shape) for name, (place, shape) in layout.items()}
        places = {
            pool: Places(own["count"], own["slots", pool], own["rope"].view(torch.float32)) for pool in self._pools
        }
        tasks = {}
        for reach, planner in self._planners.items():
            short, tall, parts = (own[name, reach] for name in ("short", "tall", "parts"))
            tasks[reach] = Tasks(short, tall, parts, own["block ids"], own["ends"], planner.tilings)
        chunks = Chunks(own["chunks"], own["tiles"]) if self._delta_rows else None
        return Tables(own["count"], places, tasks, chunks, own["adapters"])

    def _tables(self, batch: Batch) -> dict[_Name, Array]:
        chunks, within = spread(np.diff(batch.row_starts))
        tokens = batch.num_past[chunks] + within
        ends = batch.visible_ends if len(batch.visible_ends) else tokens + 1
        tables: dict[_Name, Array] = {"count": np.array([len(tokens)]), "ends": ends, "rope": self._rope(batch)}
        blocks, offsets = np.divmod(tokens, self._block_size)
        for is_sliding in self._pools:
            block_ids = batch.window_block_ids if is_sliding else batch.block_ids
            tables["slots", is_sliding] = block_ids[batch.block_starts[chunks] + blocks] * self._block_size + offsets
        for reach, planner in self._planners.items():
            tables["short", reach], tables["tall", reach], tables["parts", reach] = planner(batch, ends)
        if self._delta_rows:
            tables["chunks"], tables["tiles"] = delta_chunks(batch, self._delta_rows)
        tables["adapters"] = adapter_tiles(batch.adapters)
        return tables

    def _heights(self, room: Room) -> dict[_Name, int]:
        """Of the tables that need more or fewer lines than the room has rows."""
        heights: dict[_Name, int] = {"count": 1, "adapters": most_tiles(room.num_rows, self._num_adapters)}
        for reach, planner in self._planners.items():
            heights["short", reach], heights["tall", reach] = planner.most_tasks(*room)
        return heights

    def _rope(self, batch: Batch) -> Array:
        rope = batch.cos.copy()
        for columns in self._ropes:
            second_half = slice(columns.start + len(columns) // 2, columns.stop)
            rope[:, second_half] = batch.sin[:, second_half]
        return rope.view(np.int32)
