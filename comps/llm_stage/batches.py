"""From a step to the arrays that back ends take. It checks all that a kernel would trust."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..common.errors import BadInputError
from ..common.rpc.tensors import Array
from ..models.adapters.served import OWN
from ..planning.pools import Pools
from ..v1 import stage_pb2 as pb
from .backends.base import BackendConfig, Batch, View
from .rope import Rope
from .sampling.sampler import logit_rows


class BatchMaker:
    def __init__(self, config: BackendConfig) -> None:
        self._config, self._spec, self._size = config, config.spec, config.block_size
        self._rope = Rope(config.spec)
        self._adapters = {OWN: -1} | {name: number for number, name in enumerate(config.adapters)}

    def __call__(self, step: pb.Step, pools: Pools) -> Batch:
        """A wrong block id would write outside the pool."""
        chunks = step.chunks
        if not chunks or not all(chunk.num_tokens for chunk in chunks):
            raise BadInputError("a step needs chunks, each with tokens")
        row_starts = [0, *itertools.accumulate(chunk.num_tokens for chunk in chunks)]
        if not row_starts[-1] == len(step.token_ids) == len(step.positions):
            raise BadInputError("a step's chunks, token ids and positions differ in length")
        lengths = [-(-(chunk.num_past + chunk.num_tokens) // self._size) for chunk in chunks]
        logits, states = _output_rows(chunks) if self._config.has_head else ([], [])
        more: dict[str, Any] = {}
        if window := self._spec.sliding_window:
            gaps = [max(chunk.num_past + 1 - window, 0) // self._size for chunk in chunks]
            tables = [[0] * gap + list(chunk.window_block_ids) for gap, chunk in zip(gaps, chunks, strict=True)]
            more["window_block_ids"] = _block_table(tables, lengths, pools.window_blocks)
        if any(chunk.two_way for chunk in chunks):
            more["visible_ends"] = np.concatenate([_visible_ends(chunk) for chunk in chunks])
        if self._spec.is_recurrent:
            more |= _states(chunks, pools.states)
        if self._spec.keeps_all_tokens:
            block_ids = _block_table([chunk.block_ids for chunk in chunks], lengths, pools.blocks)
        else:
            block_ids = np.zeros(sum(lengths), np.int32)
        return Batch(
            *self._rope(_positions(step)),
            num_past=np.array([chunk.num_past for chunk in chunks], np.int32),
            row_starts=np.array(row_starts, np.int32),
            block_ids=block_ids,
            block_starts=np.array([0, *itertools.accumulate(lengths)], np.int32),
            logit_rows=np.array(logits, np.int32),
            state_rows=np.array(states, np.int32),
            adapters=self._row_adapters(chunks),
            **more,
        )

    def _row_adapters(self, chunks: Sequence[pb.Chunk]) -> Array:
        try:
            numbers = [self._adapters[chunk.adapter] for chunk in chunks]
        except KeyError as error:
            raise BadInputError(f"this stage has no adapter {error}") from None
        if max(numbers) < 0:
            return np.empty(0, np.int32)
        return np.repeat(np.array(numbers, np.int32), [chunk.num_tokens for chunk in chunks])


def views_of(step: pb.Step) -> tuple[View, ...]:
    views = tuple(View(range(v.step_row, v.step_row + v.num_rows), tuple(v.keys)) for v in step.views)
    if any(view.rows.stop > len(step.token_ids) or not (view.rows and view.keys) for view in views):
        raise BadInputError("a view needs images, and rows that lie inside the step")
    return views


def trial_chunk(config: BackendConfig, num_tokens: int) -> pb.Chunk:
    """The start of a sequence whose results nobody wants. It overwrites the first block of each pool."""
    blocks, adapter = [0] * -(-num_tokens // config.block_size), next(iter(config.adapters), OWN)
    return pb.Chunk(num_tokens=num_tokens, block_ids=blocks, window_block_ids=blocks, sampling={}, adapter=adapter)


def _positions(step: pb.Step) -> Array:
    if not (step.heights or step.widths):
        return np.array(list(step.positions))
    if not len(step.heights) == len(step.widths) == len(step.positions):
        raise BadInputError("a step's positions, heights and widths differ in length")
    return np.array([list(step.positions), list(step.heights), list(step.widths)]).T


def _block_table(tables: Sequence[Sequence[int]], lengths: list[int], pool_size: int) -> Array:
    if list(map(len, tables)) != lengths:
        raise BadInputError("a step needs chunks with exactly the blocks that hold their tokens")
    block_ids = [block for table in tables for block in table]
    if max(block_ids) >= pool_size:
        raise BadInputError(f"block {max(block_ids)} is outside the pool of {pool_size}")
    return np.array(block_ids, np.int32)


def _visible_ends(chunk: pb.Chunk) -> Array:
    ends = np.arange(chunk.num_past + 1, chunk.num_past + chunk.num_tokens + 1, dtype=np.int32)
    for run in chunk.two_way:
        first = run.start - chunk.num_past
        if first < 0 or first + run.length > chunk.num_tokens:
            raise BadInputError("a two-way run must lie whole inside its chunk")
        ends[first : first + run.length] = run.start + run.length
    return ends


def _states(chunks: Sequence[pb.Chunk], pool_size: int) -> dict[str, Array]:
    sources = [chunk.state_in if chunk.num_past else -1 for chunk in chunks]
    targets = [chunk.state_out for chunk in chunks]
    lasting = [chunk.num_tokens - chunk.num_guesses for chunk in chunks]
    if (last := max(sources + targets)) >= pool_size:
        raise BadInputError(f"state {last} is outside the pool of {pool_size}")
    written = set(targets)
    if len(written) < len(targets) or any(a != b and a in written for a, b in zip(sources, targets, strict=True)):
        raise BadInputError("a chunk writes a state that another chunk of the step uses")
    if min(lasting) < 1:
        raise BadInputError("a chunk has nothing but guesses")
    arrays = {"states_in": sources, "states_out": targets, "num_lasting": lasting}
    return {name: np.array(values, np.int32) for name, values in arrays.items()}


def _output_rows(chunks: Iterable[pb.Chunk]) -> tuple[list[int], list[int]]:
    """The rows whose logits are needed, and those whose last hidden states are."""
    logits: list[int] = []
    states: list[int] = []
    start = 0
    for chunk in chunks:
        scored, sampled = logit_rows(chunk)
        end = start + chunk.num_tokens
        if sampled.start < 0 or max(len(scored), chunk.num_pooled) > chunk.num_tokens:
            raise BadInputError("a chunk has more guesses, scores or pooled rows than tokens")
        logits += [start + row for row in (*scored, *sampled)]
        states += range(end - chunk.num_pooled, end)
        start = end
    return logits, states
