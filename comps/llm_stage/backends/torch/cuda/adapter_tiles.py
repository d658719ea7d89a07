"""Sorts a step's rows by their adapters, into the tiles that the low-rank kernels take."""

import numpy as np
import torch
from torch import Tensor

from .....common.rpc.tensors import Array
from ..low_ranks import RowAdapters, Terms, rows_by_adapter
from ..transfers import upload
from .kernels import low_rank

_HEIGHT = low_rank.TILE_ROWS.value


def adapter_tiles(adapters: Array) -> Array:
    tiles = [np.empty((0, 1 + _HEIGHT), np.int32)]
    for adapter, rows in rows_by_adapter(adapters).items():
        tiles.append(own := np.zeros((-(-len(rows) // _HEIGHT), 1 + _HEIGHT), np.int32))
        own[:, 0], own[:, 1:].flat[: len(rows)] = adapter, rows + 1
    return np.concatenate(tiles)


def most_tiles(num_rows: int, num_adapters: int) -> int:
    """Each adapter that is used has one tile that is not full, at most."""
    used = min(num_adapters, num_rows)
    return used and used + (num_rows - used) // _HEIGHT


class TiledAdapters(RowAdapters):
    def __init__(self, adapters: Array, device: torch.device, tiles: Tensor | None = None) -> None:
        """The step's tables have the `tiles` of all its rows."""
        super().__init__(adapters, device)
        self._tiles = tiles

    def add(self, result: Tensor, x: Tensor, terms: Terms) -> None:
        if self._tiles is None:
            self._tiles = upload(adapter_tiles(self._adapters), self._device)
        if len(self._tiles):
            low_rank.add_terms(result, x, terms, self._tiles)
