"""What LoRA adapters add to products. They stay on the device, also those of offloaded layers."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....common.rpc.tensors import Array
from ....layers.ops import Linear
from ...weights import StageWeights
from ...weights.adapters import AdapterWeights
from .transfers import upload


class Term(NamedTuple):
    """One adapter's for one module: from `start` on lie a [rank, inputs] and b transposed, [rank, outputs]."""

    start: int
    rank: int
    """0 if it leaves the module alone."""

    first_output: int
    num_outputs: int


class Terms(NamedTuple):
    """All adapters' for one product."""

    values: Tensor
    by_adapter: list[list[Term]]
    table: Tensor
    """The same on the device, as int64 [adapters, modules, fields]."""

    most_rank: int


LowRanks = dict[tuple[str, ...], Terms]
"""By the modules of those products that any adapter changes."""


def load_low_ranks(
    adapters: Sequence[AdapterWeights],
    weights: StageWeights,
    linears: Iterable[Linear],
    device: torch.device,
    dtype: torch.dtype,
) -> LowRanks:
    low_ranks = LowRanks()
    for linear in linears:
        names = [f"{module}.weight" for module in linear.modules]
        if any(name in adapter for adapter in adapters for name in names):
            heights = [(name, weights.shape(name)[0]) for name in names]
            low_ranks[linear.modules] = join_terms(adapters, heights, device, dtype)
    return low_ranks


def join_terms(
    adapters: Sequence[AdapterWeights], heights: Sequence[tuple[str, int]], device: torch.device, dtype: torch.dtype
) -> Terms:
    """`heights` are those of the product's weights, with their names. One may come twice."""
    parts, start, by_adapter = list[Array](), 0, list[list[Term]]()
    for adapter in adapters:
        by_adapter.append([])
        first = 0
        for name, height in heights:
            a, b = adapter.read(name) if name in adapter else np.empty((2, 0, 0), np.float32)
            by_adapter[-1].append(Term(start, len(a), first, height))
            parts += [a.ravel(), b.T.ravel()]
            start, first = start + a.size + b.size, first + height
    values, table = torch.from_numpy(np.concatenate(parts)).to(device, dtype), torch.tensor(by_adapter, device=device)
    return Terms(values, by_adapter, table, max(term.rank for terms in by_adapter for term in terms))


class RowAdapters:
    """Which adapter each row has, as in `Batch.adapters`."""

    def __init__(self, adapters: Array, device: torch.device) -> None:
        self._adapters, self._device = adapters, device

    def select(self, rows: Array | slice) -> Self:
        return type(self)(self._adapters[rows] if len(self._adapters) else self._adapters, self._device)

    def add(self, result: Tensor, x: Tensor, terms: Terms) -> None:
        """To the product of these rows."""
        for adapter, rows in self._rows.items():
            inputs = x[rows]
            for start, rank, first, count in terms.by_adapter[adapter]:
                if rank:
                    sizes = [rank * x.shape[1], rank * count]
                    a, b = terms.values[start : start + sum(sizes)].to(x.dtype).split(sizes)
                    term = functional.linear(inputs, a.view(rank, -1)) @ b.view(rank, count)
                    result[:, first : first + count].index_add_(0, rows, term)

    @functools.cached_property
    def _rows(self) -> dict[int, Tensor]:
        return {adapter: upload(rows, self._device) for adapter, rows in rows_by_adapter(self._adapters).items()}


def rows_by_adapter(adapters: Array) -> dict[int, Array]:
    return {adapter: np.flatnonzero(adapters == adapter) for adapter in sorted(set(adapters.tolist()) - {-1})}
