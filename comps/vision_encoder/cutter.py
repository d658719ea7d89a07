"""Decodes image files and cuts them into tiles, on a few threads that requests share."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from ..v1.sequence_pb2 import TileLayout
from . import metrics
from .pictures.decoding import decode
from .tiles.tile import Tile
from .towers.base import Tower

_NUM_THREADS = 2  # each may hold a picture of hundreds of megabytes

Size = tuple[int, int]


class Cutter:
    def __init__(self, tower: Tower, tower_name: str, max_pixels: int) -> None:
        self._tower = tower
        self._tower_name = tower_name
        self._max_pixels = max_pixels
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "decode")
        self._shares = WeakValueDictionary[Hashable, asyncio.Semaphore]()

    async def cut(
        self, data: bytes, layout_of: Callable[[Size], TileLayout], cache_salt: str, request: Hashable
    ) -> tuple[Size, list[Tile]]:
        """A request has no more files in line than there are threads, so others pass the rest of its own."""
        share = self._shares.setdefault(request, asyncio.Semaphore(_NUM_THREADS))
        async with share:
            return await asyncio.wrap_future(self._threads.submit(self._cut, data, layout_of, cache_salt))

    def _cut(self, data: bytes, layout_of: Callable[[Size], TileLayout], cache_salt: str) -> tuple[Size, list[Tile]]:
        picture = decode(data, self._max_pixels)
        metrics.DECODES.inc()
        layout = layout_of(picture.size)
        pieces = self._tower.cut(picture, layout)
        num_rows = layout.num_tokens // len(pieces)
        return picture.size, [Tile.of(pixels, num_rows, cache_salt, self._tower_name) for pixels in pieces]
