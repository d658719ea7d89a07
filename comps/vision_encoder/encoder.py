"""Keeps prepared images, and encodes them one at a time, oldest first."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache
from prometheus_client import Counter, Gauge

from ..common.rpc.tensors import Array
from ..models.family import Vision
from ..v1.sequence_pb2 import TileLayout
from .pictures.decoding import DECODER, decode
from .towers.base import Tower

HITS = Counter("vlmesh_encoder_cache_hits", "Embeddings that were cached or already being made.")
MISSES = Counter("vlmesh_encoder_cache_misses", "Embeddings that needed the tower.")
TILES = Counter("vlmesh_encoder_tiles", "Tiles that went through the tower.")
BUSY = Counter("vlmesh_encoder_busy_seconds", "Time spent in the tower.")
CACHE_BYTES = Gauge("vlmesh_encoder_cache_bytes", "The size of the cached embeddings.")
HELD = Gauge("vlmesh_encoder_held_images", "Images whose bytes are kept for open Prepare calls.")
QUEUED = Gauge("vlmesh_encoder_queued_images", "Images that are being encoded or wait for it.")

_KNOWN_SIZES = 4096
_DECODING_THREADS = 2  # each may hold a picture of hundreds of megabytes


@dataclass
class _HeldImage:
    data: bytes
    layout: TileLayout
    num_holders: int = 0


@dataclass
class _Job:
    task: asyncio.Task[Array]
    num_waiters: int = 0


class Encoder:
    def __init__(self, vision: Vision, tower: Tower, revision: str, cache_bytes: int, max_pixels: int) -> None:
        self._vision = vision
        self._tower = tower
        self._version = f"{revision} {tower.arithmetic} {DECODER}"
        self._max_pixels = max_pixels
        self._sizes = LRUCache[str, tuple[int, int]](_KNOWN_SIZES)  # a chat sends its images again each turn
        self._embeddings = LRUCache[str, Array](cache_bytes, getsizeof=lambda rows: rows.nbytes)
        self._held: dict[str, _HeldImage] = {}
        self._jobs: dict[str, _Job] = {}
        self._tower_lock = asyncio.Lock()
        self._decoding_threads = ThreadPoolExecutor(_DECODING_THREADS, "decode")
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        CACHE_BYTES.set_function(lambda: self._embeddings.currsize)
        HELD.set_function(lambda: len(self._held))
        QUEUED.set_function(lambda: len(self._jobs))

    @contextlib.asynccontextmanager
    async def prepare(
        self, data: bytes, max_tiles: int | None, cache_salt: str = ""
    ) -> AsyncIterator[tuple[str, TileLayout]]:
        """Yields the image's key and layout, and keeps its bytes until the block ends."""
        # The salt's digest has one length, so no file can stand in for a salt.
        salted = hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest())
        await asyncio.to_thread(salted.update, data)
        digest = salted.hexdigest()
        size = self._sizes.get(digest)
        if size is None:
            size = await asyncio.wrap_future(self._decoding_threads.submit(lambda: decode(data, self._max_pixels).size))
            self._sizes[digest] = size
        layout = self._vision.layout(*size, max_tiles)
        key = hashlib.sha256(f"{self._version} {layout.rows}x{layout.columns} {digest}".encode()).hexdigest()
        held = self._held.setdefault(key, _HeldImage(data, layout))
        held.num_holders += 1
        try:
            yield key, layout
        finally:
            held.num_holders -= 1
            if not held.num_holders:
                del self._held[key]

    async def embed(self, key: str) -> Array | None:
        """None if the image is unknown. Callers share one job, which stops when the last of them is cancelled."""
        if (cached := self._embeddings.get(key)) is not None:
            HITS.inc()
            return cached
        if key in self._jobs:
            HITS.inc()
        elif key in self._held:
            MISSES.inc()
            self._jobs[key] = _Job(asyncio.create_task(self._encode(key, self._held[key])))
        else:
            return None
        job = self._jobs[key]
        job.num_waiters += 1
        try:
            return await asyncio.shield(job.task)
        finally:
            job.num_waiters -= 1
            if not job.num_waiters:
                job.task.cancel()
                del self._jobs[key]

    async def _encode(self, key: str, held: _HeldImage) -> Array:
        async with self._tower_lock:
            submit = self._tower_thread.submit
            pieces = await asyncio.wrap_future(submit(self._preprocess, held))
            num_tiles = held.layout.num_tiles // len(pieces)  # tiles that attend to each other come in one piece
            rows = [await asyncio.wrap_future(submit(self._encode_piece, piece, num_tiles)) for piece in pieces]
        embeddings = np.concatenate(rows)
        if embeddings.nbytes <= self._embeddings.maxsize:
            self._embeddings[key] = embeddings
        return embeddings

    def _preprocess(self, held: _HeldImage) -> list[Array]:
        return self._tower.cut(decode(held.data, self._max_pixels), held.layout)

    def _encode_piece(self, piece: Array, num_tiles: int) -> Array:
        started = time.perf_counter()
        (rows,) = self._tower.encode([piece])
        BUSY.inc(time.perf_counter() - started)
        TILES.inc(num_tiles)
        return rows
