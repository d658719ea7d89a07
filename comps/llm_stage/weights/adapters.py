"""One stage's share of an adapter, or one rank's."""

from collections.abc import Iterable

import numpy as np

from ...models.adapters import Adapter
from ...models.adapters.placement import changed_copy
from ...models.checkpoint import Checkpoint
from ...models.family import Model
from ...models.files.header import StoredTensor
from ...models.tensors.adapter_files import LowRank, read_pair, read_rows
from . import StageWeights
from .slices import Share, Slice, stored_rows

__all__ = ["AdapterWeights", "LowRank", "adapters_beside"]

_BLOCK_VALUES = 4 << 20


class AdapterWeights:
    """By our names for the matrices that it changes. Pairs are read on demand, and those of other stages never.

    A rank with some of a matrix's rows gets those of b. One with some of its columns gets those of a, so that the
    ranks' terms add up as their products do.
    """

    def __init__(
        self, adapter: Adapter, checkpoint: Checkpoint, model: Model, layers: range, rank: int = 0, num_ranks: int = 1
    ) -> None:
        placement, shapes = adapter.place(checkpoint, model), dict(model.decoder.tensors(layers))
        self._adapter, self._pairs = adapter, placement.decoder
        self._slices: dict[str, Slice] = {}
        for name, shape in shapes.items():
            if name in self._pairs:
                num_groups, offset, stride = stored_rows(model, name, shape[0])
                own = Share(layers, rank, num_ranks).of(model.decoder, name, shape)
                self._slices[name] = Slice(self._pairs[name].module, *own, shape[0] // num_groups, offset, stride)
        if rank == 0:
            for name in placement.copies.keys() & shapes.keys():
                self._check_copy(placement.copies[name], StageWeights(checkpoint, model, layers), name)

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def read(self, name: str) -> LowRank:
        piece, (a, b) = self._slices[name], read_pair(self._adapter, self._pairs[name])
        assert piece.columns is not None
        rows = np.concatenate([b[first : first + length] for first, length in piece.runs()])
        return LowRank(np.ascontiguousarray(a[:, piece.columns.start : piece.columns.stop]), rows)

    def _check_copy(self, copy: StoredTensor, base: StageWeights, name: str) -> None:
        """In the copy's type, since the base may have been trained on in a narrower one than it is stored in."""
        height, step = copy.shape[0], max(_BLOCK_VALUES // copy.shape[1], 1)
        with self._adapter.blamed():
            for start in range(0, height, step):
                rows = range(start, min(start + step, height))
                values = read_rows(self._adapter, copy, rows)
                if not np.array_equal(values, base.read_rows(name, rows).astype(np.float32).astype(values.dtype)):
                    raise changed_copy(copy)


def adapters_beside(weights: StageWeights, adapters: Iterable[Adapter]) -> list[AdapterWeights]:
    """The same share of each as the weights are."""
    return [AdapterWeights(adapter, *weights.origin) for adapter in adapters]
