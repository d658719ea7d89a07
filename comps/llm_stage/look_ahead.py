"""Keeps a GPU busy while a step's result goes to the scheduler and the next step comes back.

While streams only decode, the next step is known: the tokens just picked. A stage that holds the whole model starts it
at once, and uses its logits if the step that comes asks for those rows and no others. Nothing is sampled ahead, and
the keys and values go where that step would write them, so a wrong forecast costs time and changes no answer.
"""

from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..v1 import stage_pb2 as pb
from .backends.base import Batch
from .runner import Runner
from .sampling.logits import Logits

# A hit saves a round trip and a miss wastes most of a step, which is about four times as long.
_WORTHWHILE_HITS = 0.8
_MEMORY = 8  # steps over which hits are averaged


@dataclass
class Forecast:
    step: pb.Step = field(default_factory=pb.Step)
    """A sequence whose last block is full has one of the runner's spare blocks in place of its next."""

    batch: Batch | None = None
    logits: Logits | None = None


class _Pool(NamedTuple):
    """One of the pools of blocks."""

    name: str
    window: int
    block_size: int

    def blocks(self, chunk: pb.Chunk) -> MutableSequence[int]:
        return chunk.window_block_ids if self.window else chunk.block_ids

    def first(self, num_past: int) -> int:
        """Which of its sequence's blocks a chunk's list starts with."""
        return max(num_past + 1 - self.window, 0) // self.block_size if self.window else 0

    def past_blocks(self, chunk: pb.Chunk) -> tuple[int, ...]:
        return tuple(self.blocks(chunk)[: -(-chunk.num_past // self.block_size) - self.first(chunk.num_past)])


class LookAhead:
    """For each step: `take`, or else compute it; `prepare`; sample; `start`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._started: Forecast | None = None
        self._hits = 1.0
        spec, size = runner.config.spec, runner.config.block_size
        self._pools = [_Pool("blocks", 0, size)] if spec.keeps_all_tokens else []
        if spec.sliding_window:
            self._pools.append(_Pool("window_blocks", spec.sliding_window, size))

    def take(self, step: pb.Step) -> Logits | None:
        """The step's logits, if they are under way. Its keys and values then need no computing either."""
        forecast, self._started = self._started, None
        if forecast is None:
            return None
        rows = self._match(forecast.step, step)
        self._hits += ((rows is not None) - self._hits) / _MEMORY
        if rows is None or forecast.logits is None:
            return None
        pairs = [(forecast.step.chunks[row], chunk) for row, chunk in zip(rows, step.chunks, strict=True)]
        for pool in self._pools:
            lasts = ((pool.blocks(ahead)[-1], pool.blocks(asked)[-1]) for ahead, asked in pairs)
            if moves := [(source, target) for source, target in lasts if source != target]:
                self._runner.backend.copy_blocks(pool.name, moves)
        return forecast.logits if rows == list(range(len(forecast.step.chunks))) else forecast.logits.select(rows)

    def prepare(self, step: pb.Step) -> Forecast | None:
        """All of the next step but its tokens. It is meant to be called while the GPU computes this one."""
        runner, forecast, end = self._runner, Forecast(), 0
        if not runner.num_spare_blocks:
            return None
        spares = iter(range(runner.num_spare_blocks))
        for chunk in step.chunks:
            end += chunk.num_tokens
            if not chunk.HasField("sampling") or chunk.num_guesses:
                return None  # a prompt that goes on, or a stream that will guess again
            length = chunk.num_past + chunk.num_tokens
            added = forecast.step.chunks.add(num_past=length, num_tokens=1, sampling={}, adapter=chunk.adapter)
            for pool in self._pools:
                pool.blocks(added).extend(pool.blocks(chunk)[pool.first(length) - pool.first(chunk.num_past) :])
            if length % runner.config.block_size == 0:
                if (spare := next(spares, None)) is None:
                    return None
                for pool in self._pools:
                    pool.blocks(added).append(getattr(runner.pools, pool.name) + spare)
            forecast.step.positions.append(step.positions[end - 1] + 1)
        forecast.step.token_ids.extend([0] * len(step.chunks))
        if self._hits >= _WORTHWHILE_HITS:
            forecast.batch = runner.batch_ahead(forecast.step)
        return forecast

    def start(self, forecast: Forecast, result: pb.StepResult) -> None:
        forecast.step.token_ids[:] = result.token_ids
        if forecast.batch:
            forecast.logits = self._runner.logits_ahead(forecast.step, forecast.batch)
        self._started = forecast

    def _match(self, forecast: pb.Step, step: pb.Step) -> list[int] | None:
        """The forecast's row for each chunk. Logits follow from the blocks, the adapter, the token and its place."""
        if step.images or step.heights or not len(step.chunks) == len(step.token_ids) == len(step.positions) > 0:
            return None
        size = self._runner.config.block_size

        def keys(of: pb.Step) -> list[tuple[object, ...]]:
            rows = zip(of.chunks, of.token_ids, of.positions, strict=True)
            return [(*token, c.adapter, c.num_past, *(p.past_blocks(c) for p in self._pools)) for c, *token in rows]

        known = {key: row for row, key in enumerate(keys(forecast))}
        rows = [known.get(key, -1) for key in keys(step)]
        is_plain = all(
            c.num_tokens == 1
            and c.HasField("sampling")
            and not (c.num_guesses or c.scored_ids or c.num_pooled)
            and len(pool.blocks(c)) == c.num_past // size + 1 - pool.first(c.num_past)
            and pool.blocks(c)[-1] < getattr(self._runner.pools, pool.name)
            for c in step.chunks
            for pool in self._pools
        )
        return rows if is_plain and -1 not in rows else None
