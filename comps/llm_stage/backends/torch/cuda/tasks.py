"""Shares a step's work out among the programs of the kernels that look past their own row."""

from typing import NamedTuple

import numpy as np
import torch

from .....common.rpc.tensors import Array
from .....models.layer_spec import Attention
from ...base import Batch
from .kernels.attention import IS_TALL, MAX_PARTS, PART_FIELDS, TASK_FIELDS, TOKEN_STEP, tilings

MAX_SHORT_ROWS = 8  # a token and its guesses; a longer chunk is part of a prompt

_PROGRAMS_PER_CORE = 2


class Gpu(NamedTuple):
    num_cores: int
    shared_bytes: int
    """The most that one program may have."""


class Reach(NamedTuple):
    """Layers that are alike in this have the same tasks."""

    group: int
    num_kv_heads: int
    head_dim: int
    window: int
    two_way: bool

    @classmethod
    def of(cls, spec: Attention) -> "Reach":
        group = spec.num_heads // spec.num_kv_heads
        return cls(group, spec.num_kv_heads, spec.head_dim, spec.window, spec.two_way_images)


class AttentionPlanner:
    def __init__(self, reach: Reach, dtype: torch.dtype, gpu: Gpu) -> None:
        self._reach, self.tilings = reach, tilings(reach.group, reach.head_dim, dtype, gpu.shared_bytes)
        self._short_rows, self._tall_rows = (tiling.height // reach.group for tiling in self.tilings)
        self._enough_tasks = -(-_PROGRAMS_PER_CORE * gpu.num_cores // reach.num_kv_heads)

    def most_tasks(self, num_rows: int, has_prompts: bool) -> tuple[int, int]:
        """Short and tall, of any such step."""
        num_tall = num_rows // self._tall_rows + num_rows // (MAX_SHORT_ROWS + 1) if has_prompts else 0
        return num_rows + self._enough_tasks, num_tall

    def __call__(self, batch: Batch, ends: Array) -> tuple[Array, Array, Array]:
        """The short tasks, the tall ones, and each row's parts. `ends` is as `Batch.visible_ends`."""
        lengths = np.diff(batch.row_starts)
        is_short = lengths <= MAX_SHORT_ROWS
        tall = self._tiles(batch, ends, lengths * ~is_short, self._tall_rows)
        tall = tall[np.argsort(tall[:, 4] - tall[:, 5])]  # the longest first, so that none starts last
        short, parts = self._split(self._tiles(batch, ends, lengths * is_short, self._short_rows), len(ends))
        return short, tall, parts

    def _tiles(self, batch: Batch, ends: Array, lengths: Array, height: int) -> Array:
        """Tasks that take all that they see of their context."""
        chunks, turns = spread(-(-lengths // height))
        done = turns * height
        tiles = np.zeros((len(chunks), TASK_FIELDS.value), np.int64)
        tiles[:, 0], tiles[:, 1] = batch.row_starts[chunks] + done, np.minimum(lengths[chunks] - done, height)
        tiles[:, 2], tiles[:, 3] = batch.num_past[chunks] + done, batch.block_starts[chunks]
        tiles[:, 5] = ends[tiles[:, 0] + tiles[:, 1] - 1] if self._reach.two_way else tiles[:, 2] + tiles[:, 1]
        if window := self._reach.window:
            tiles[:, 3] += len(batch.block_ids)
            tiles[:, 4] = np.maximum(tiles[:, 2] + 1 - window, 0) // TOKEN_STEP * TOKEN_STEP
        return tiles

    def _split(self, tiles: Array, num_rows: int) -> tuple[Array, Array]:
        """Cuts contexts into stretches of about equal length."""
        lengths = tiles[:, 5] - tiles[:, 4]
        span = np.maximum(-(-lengths.sum() // self._enough_tasks), -(-lengths // MAX_PARTS))
        span = -(-span // TOKEN_STEP) * TOKEN_STEP
        counts = -(-lengths // span)
        owners, turns = spread(counts)
        tasks = tiles[owners]
        tasks[:, 4] += turns * span[owners]
        tasks[:, 5] = np.minimum(tasks[:, 4] + span[owners], tasks[:, 5])
        owners, within = spread(tiles[:, 1])
        parts = np.full((num_rows, PART_FIELDS.value), IS_TALL.value)
        parts[tiles[owners, 0] + within] = np.stack([(np.cumsum(counts) - counts)[owners], counts[owners], within], 1)
        return tasks, parts


def delta_chunks(batch: Batch, height: int) -> tuple[Array, Array]:
    """The chunks whole, and in tiles of this height."""
    lengths = np.diff(batch.row_starts)
    fields = batch.row_starts[:-1], lengths, batch.states_in, batch.states_out, batch.num_lasting, 0 * lengths
    whole, (chunks, turns) = np.stack(fields, 1), spread(-(-lengths // height))
    tiles = whole[chunks]
    tiles[:, -1] = turns * height
    return whole, tiles


def spread(counts: Array) -> tuple[Array, Array]:
    """For things that have these counts of items: each item's thing, and its number within that."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
