"""Steps whose results nobody wants, which show whether the kernels and the graphs work on this GPU."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .....layers.decoder import Stack
from .....layers.ops import Mixture
from .....layers.transformer import Layer
from .....models.layer_spec import Attention
from ....rope import Rope
from ...base import BackendConfig, Batch
from ..layers import Tensors
from ..ops import Memory, TorchOps, run_layers
from ..pools import TRIAL_STATES, TRIAL_TOKENS
from ..transfers import upload
from .ops import FusedOps
from .tables import TableMaker
from .tasks import MAX_SHORT_ROWS, spread


class Trial(NamedTuple):
    batch: Batch
    rows: Tensor


class Trials:
    """They write to the first units of each pool, and nothing reads that later: a sequence reads only what it wrote."""

    def __init__(self, config: BackendConfig, memory: Memory, maker: TableMaker) -> None:
        """`memory` is that of a rank by itself."""
        self._config, self._memory, self._maker, self._rope = config, memory, maker, Rope(config.spec)
        sizes = config.spec.hidden_size, Stack.of(config.spec, config.layers).side_size
        random = np.random.default_rng(0)
        self._rows, self._side = (0.02 * random.standard_normal((TRIAL_TOKENS, size), np.float32) for size in sizes)

    def step(self, lengths: list[int], seed: int = 0, num_past: int = 0) -> Trial:
        """The chunks follow each other in one sequence, so few blocks are enough and no two rows write the same slot.

        A longer chunk has an image and a guess. Only with a past are states read, and then by two chunks at most.
        """
        starts, counts = np.cumsum([0, *lengths], dtype=np.int32), np.array(lengths, np.int32)
        assert num_past + starts[-1] <= TRIAL_TOKENS
        rows, ends = np.arange(starts[-1]), num_past + starts[1:]
        num_blocks, picked = -(-ends // self._config.block_size), (seed + rows) % TRIAL_TOKENS
        blocks, slots = spread(num_blocks)[1].astype(np.int32), np.arange(len(lengths), dtype=np.int32) % TRIAL_STATES
        count = len(self._config.adapters)
        adapters = np.array([*range(count), -1], np.int32)[(seed + rows) % (count + 1)]
        batch = Batch(
            *self._rope(seed + num_past + rows),
            num_past=ends - counts,
            row_starts=starts,
            block_ids=blocks,
            block_starts=np.cumsum([0, *num_blocks], dtype=np.int32),
            window_block_ids=blocks ^ 1,
            logit_rows=np.empty(0, np.int32),
            visible_ends=np.maximum(num_past + rows + 1, np.repeat(ends - 1, counts)).astype(np.int32),
            states_in=slots if num_past else np.full_like(slots, -1),
            states_out=slots,
            num_lasting=np.maximum(counts - 1, 1),
            adapters=adapters if count else adapters[:0],
            side=self._side[picked] if self._side.size else None,
        )
        return Trial(batch, upload(self._rows[picked], self._memory.device).to(self._memory.dtype))

    def check_layer(self, layer: Layer, tensors: Tensors) -> None:
        """Its result and what it leaves in a made-up cache. One layer at a time, since rounding adds up over many.

        Some layers, such as Qwen2's first, magnify rounding. So the measure is how far torch's own lies from float32.
        """
        memory, mixer, size = self._memory, layer.spec.mixer, self._config.block_size
        batch, x = self.step([MAX_SHORT_ROWS + 1, 3], num_past=size - 2)
        owner = mixer.kv_from if isinstance(mixer, Attention) and mixer.kv_from is not None else layer.number
        like = memory.caches[owner]
        like = like[:, : 2 * size] if isinstance(mixer, Attention) else like[:TRIAL_STATES]
        before = np.random.default_rng(0).normal(0, 0.3, like.shape).astype(np.float32)

        def results(dtype: torch.dtype, is_fused: bool = False) -> tuple[Tensor, Tensor]:
            cache = upload(before, memory.device).to(like.dtype, copy=True)
            own = dataclasses.replace(memory, dtype=dtype, caches={owner: cache})
            ops = _RoutedFusedOps.for_step(own, batch, self._maker) if is_fused else _RoutedOps(own, batch)
            return run_layers(ops, [(layer, tensors)], x.to(dtype, copy=True)), cache.flatten(1)

        runs = results(memory.dtype, is_fused=True), results(memory.dtype), results(torch.float32)
        for ours, torchs, exact in zip(*runs, strict=True):
            self.compare(ours, exact, slack=2 * _error(torchs, exact))

    def compare(self, ours: Tensor, expected: Tensor, slack: float = 0) -> None:
        """Other shapes pick other kernels, which round differently."""
        precision = self._config.precision
        tolerance = 1e-4 if precision.arithmetic == precision.kv_cache == "float32" else 5e-2
        if not (error := _error(ours, expected)) <= tolerance + slack:
            raise ArithmeticError(f"a trial step is off by {error:.2g}")


class _RoutedOps(TorchOps):
    """Where two experts score alike, rounding would decide between them. Here no two do."""

    def experts(self, x: Tensor, scores: Tensor, mixture: Mixture, add_to: Tensor | None = None) -> Tensor:
        places = np.random.default_rng(0).random(scores.shape).argsort(1).astype(np.float32)
        return super().experts(x, upload(places / -4, x.device).to(scores.dtype), mixture, add_to)


class _RoutedFusedOps(_RoutedOps, FusedOps):
    pass


def chunk_lengths(row_counts: Iterable[int]) -> Iterator[list[int]]:
    """Of a step for each graph: for each count, one of streams alone and one with a prompt."""
    for count in row_counts:
        if count > MAX_SHORT_ROWS:
            yield [MAX_SHORT_ROWS + 1] + [1] * (count - MAX_SHORT_ROWS - 1)
        yield [1] * count


def _error(ours: Tensor, expected: Tensor) -> float:
    return float(((ours.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp_min(1e-12)).max())
