"""How fast all cores together can read memory, and multiply."""

import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cffi import FFI

from support.engine import run
from vlmesh.kernels.api import SOURCES
from vlmesh.kernels.memory import reserve

from ..contestants import THREADS

_READ_BYTES = 1 << 30  # far more than any cache holds
_WAYS_TO_READ = list(itertools.product((1, 4, 8, 16), (0, 256, 1024)))
_TURNS = 30_000_000


class Limits:
    def __init__(self) -> None:
        self._ffi = FFI()
        self._ffi.cdef("float read_streams(uint8_t *, size_t, size_t, size_t); size_t multiply(size_t, size_t);")
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
            run("cc", "-O2", "-march=native", "-shared", "-fPIC", "-I", SOURCES, source, "-o", library)
            self._library = self._ffi.dlopen(library)
        self._memory = reserve(_READ_BYTES)
        self._memory[:] = 1

    def bytes_per_second(self) -> float:
        """The median of five reads, in the best of several ways: by the number of streams, and by prefetching."""
        reads = [[self._read(*way) for way in _WAYS_TO_READ] for _ in range(5)]
        return max(map(statistics.median, zip(*reads, strict=True)))

    def products_per_second(self, bits: int) -> float:
        return max(_rate(lambda thread: self._library.multiply(_TURNS, bits)) for _ in range(3))

    def _read(self, num_streams: int, ahead: int) -> float:
        start, share = self._ffi.from_buffer("uint8_t[]", self._memory), _READ_BYTES // THREADS // 4096 * 4096
        length = (share // num_streams // 4096 - 1) * 4096 + 256  # so that the streams fall into different sets

        def read(thread: int) -> int:
            self._library.read_streams(start + thread * share, length, num_streams, ahead)
            return length * num_streams

        return _rate(read)


def _rate(work: Callable[[int], int]) -> float:
    """What the threads get done per second, each on a core of its own, from the first start to the last end."""
    cpus, barrier = sorted(os.sched_getaffinity(0)), threading.Barrier(THREADS)

    def timed(thread: int) -> tuple[float, int, float]:
        os.sched_setaffinity(0, cpus[thread::THREADS])
        barrier.wait()
        return time.perf_counter(), work(thread), time.perf_counter()

    with ThreadPoolExecutor(THREADS) as pool:
        starts, amounts, ends = zip(*pool.map(timed, range(THREADS)), strict=True)
    return sum(amounts) / (max(ends) - min(starts))
