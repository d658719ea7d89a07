"""Attention that reads the KV pages where they lie.

One program takes one task and one KV head. A task is a tile of one chunk's rows and a stretch of its context, and the
query heads that share the KV head count as further rows, so each key is read once. A prompt's tiles are tall and take
their whole context. A stream's are short and too few to fill a GPU, so their contexts are split, and a second kernel
joins the parts. Slots that were never written are never read.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import Attention

TASK_FIELDS = tl.constexpr(6)
"""Its first row; its number of rows, 0 for padding; its first row's position; where its sequence's blocks start among
the step's; the first token of its stretch, and the end."""

PART_FIELDS = tl.constexpr(3)
"""For each row: its first task, its number of tasks (0 for padding), and its place within the tile."""

IS_TALL = tl.constexpr(-1)
"""In place of the number of tasks."""

MAX_PARTS = 32
TOKEN_STEP = 128
"""A stretch starts at a multiple of this."""


class Tiling(NamedTuple):
    height: int
    """Rows times the query heads of one KV head."""

    num_keys: int
    """In each turn of the loop."""

    num_warps: int
    num_stages: int


def tilings(group: int, head_dim: int, dtype: torch.dtype, shared_bytes: int) -> tuple[Tiling, Tiling]:
    """The short one and the tall one, for a GPU whose programs may each have this much shared memory."""
    group = triton.next_power_of_2(group)
    head_bytes = _padded(head_dim) * dtype.itemsize
    num_keys, is_roomy = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16, shared_bytes >= 160 << 10
    if dtype == torch.float32 or (head_bytes > 256 and shared_bytes < 96 << 10):
        short, tall = Tiling(16, min(num_keys, 32), 4, 1), Tiling(32, min(num_keys, 32), 4, 1)
    elif head_bytes > 512:  # a taller tile's sums would not fit the registers
        short, tall = Tiling(16, num_keys, 4, 2), Tiling(32, num_keys, 8, 2)
    else:
        short = Tiling(16, num_keys, 4, 3)
        tall = Tiling(128, num_keys, 8, 3) if is_roomy else Tiling(64, num_keys, 4 if head_bytes <= 256 else 8, 2)
    return short._replace(height=max(short.height, group)), tall._replace(height=max(tall.height, group))


def _padded(head_dim: int) -> int:
    padded: int = triton.next_power_of_2(head_dim)
    return max(padded, 16)


@triton.jit
def _attend(
    target: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tasks: tl.tensor,
    block_ids: tl.tensor,
    ends: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    task, kv_head = tasks + program // KV_HEADS * TASK_FIELDS, program % KV_HEADS
    first_row, num_rows, position = tl.load(task).to(tl.int64), tl.load(task + 1), tl.load(task + 2)
    blocks, begin, end = block_ids + tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    if num_rows == 0:
        return
    lines, columns = tl.arange(0, HEIGHT), tl.arange(0, PADDED)[None, :]
    rows, heads = (lines // GROUP)[:, None], (kv_head * GROUP + lines % GROUP)[:, None]
    exists = (rows < num_rows) & (columns < DIM)
    query = tl.load(queries + ((first_row + rows) * GROUP * KV_HEADS + heads) * DIM + columns, exists, 0)
    visible = position + rows + 1
    if ends is not None:
        visible = tl.load(ends + first_row + rows, rows < num_rows, 0)

    # A finite start, since a row may see nothing of a stretch.
    largest = tl.full([HEIGHT], -1e30, tl.float32)
    total, sums = tl.zeros([HEIGHT], tl.float32), tl.zeros([HEIGHT, PADDED], tl.float32)
    seen_by_all = tl.maximum(tl.minimum(position + 1, end) // KEYS * KEYS, begin)
    if WINDOW:
        seen_by_all = begin
    for masked in tl.static_range(2):
        for start in range(seen_by_all if masked else begin, end if masked else seen_by_all, KEYS):
            tokens = start + tl.arange(0, KEYS)
            readable = columns < DIM
            if masked:
                readable = readable & (tokens < end)[:, None]
                if WINDOW:
                    readable = readable & (tokens > position - WINDOW)[:, None]
                block = tl.load(blocks + tokens // BLOCK, tokens < end, 0)
            else:
                block = tl.load(blocks + tokens // BLOCK)
            places = ((block.to(tl.int64) * BLOCK + tokens % BLOCK)[:, None] * KV_HEADS + kv_head) * DIM + columns
            key = tl.load(keys + places, readable, 0).to(query.dtype)
            value = tl.load(values + places, readable, 0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
            if masked:
                scores = tl.where(tokens[None, :] < visible, scores, -float("inf"))
                if WINDOW:
                    scores = tl.where(tokens[None, :] > position + rows - WINDOW, scores, -float("inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
            largest, total = raised, total * kept + tl.sum(weights, 1)
            sums = tl.dot(weights.to(query.dtype), value, sums * kept[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    if log_totals is None:
        place = (first_row + rows) * GROUP * KV_HEADS + heads
    else:
        tl.store(log_totals + program * HEIGHT + lines, largest + tl.log2(total))
        place = program.to(tl.int64) * HEIGHT + lines[:, None]
    tl.store(target + place * DIM + columns, sums / total[:, None], exists)


@triton.jit
def _join(
    target: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = parts + row * PART_FIELDS
    first_task, count, within = tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2)
    if count == IS_TALL:
        return
    turns, columns = tl.arange(0, PARTS), tl.arange(0, PADDED)
    lines = ((first_task + turns) * KV_HEADS + head // GROUP) * HEIGHT + within * GROUP + head % GROUP
    logs = tl.load(log_totals + lines, turns < count, -1e30)  # finite, so that padding becomes zeros
    exists = (turns < count)[:, None] & (columns < DIM)[None, :]
    results = tl.load(partial + lines[:, None] * DIM + columns[None, :], exists, 0)
    weights = tl.exp2(logs - tl.max(logs))
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(target + (row * GROUP * KV_HEADS + head) * DIM + columns, joined, columns < DIM)


class Tasks(NamedTuple):
    """A step's work, as int32 tensors, and how it is tiled."""

    short: Tensor
    tall: Tensor
    parts: Tensor
    block_ids: Tensor
    ends: Tensor
    """As `Batch.visible_ends`."""

    tilings: tuple[Tiling, Tiling]


def attend(queries: Tensor, cache: Tensor, tasks: Tasks, spec: Attention, block_size: int) -> Tensor:
    """Rows of padding become zeros."""
    result, (short, tall) = torch.empty_like(queries), tasks.tilings
    sizes = (spec.num_heads // spec.num_kv_heads, spec.num_kv_heads, spec.head_dim, _padded(spec.head_dim))

    def launch(target: Tensor, log_totals: Tensor | None, table: Tensor, tiling: Tiling) -> None:
        _attend[(len(table) * spec.num_kv_heads,)](
            target,
            log_totals,
            queries,
            *cache.unbind(),
            table,
            tasks.block_ids,
            tasks.ends if spec.two_way_images else None,
            math.log2(math.e) * spec.scale,
            spec.window,
            *sizes,
            block_size,
            tiling.height,
            tiling.num_keys,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )

    if len(tasks.tall):
        launch(result, None, tasks.tall, tall)
    if len(tasks.short):
        log_totals = queries.new_empty(len(tasks.short) * spec.num_kv_heads * short.height, dtype=torch.float32)
        partial = log_totals.new_empty(len(log_totals), spec.head_dim)
        launch(partial, log_totals, tasks.short, short)
        grid = (len(queries), spec.num_heads)
        _join[grid](result, partial, log_totals, tasks.parts, *sizes, short.height, MAX_PARTS, num_warps=2)
    return result
