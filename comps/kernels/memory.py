"""Memory for the kernels."""

import contextlib
import mmap

import numpy as np

from ..common.errors import VlmeshError
from ..common.rpc.tensors import Array
from .api import constants

CACHE_LINE: int = constants.CACHE_LINE
_HUGE_PAGE = 2 << 20


def reserve(num_bytes: int) -> Array:
    """Zeroed bytes, in huge pages where the system grants them. A page costs nothing until it is touched."""
    try:
        region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise VlmeshError(f"{num_bytes} bytes of memory cannot be had: {error.strerror}") from None
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages
        region.madvise(mmap.MADV_HUGEPAGE, start, num_bytes // _HUGE_PAGE * _HUGE_PAGE)
    return whole[start : start + num_bytes]


class RowBuffer:
    """Float32 rows that are used again and again, since fresh pages would cost a fault each."""

    def __init__(self, width: int) -> None:
        self._rows: Array = np.empty((0, width), np.float32)

    def take(self, count: int) -> Array:
        """The next call may hand out the same memory."""
        held, width = self._rows.shape
        if count > held or held > max(4 * count, (32 << 20) // (4 * width)):  # one huge step must not stay for good
            self._rows = _empty_rows(count, width)
        return self._rows[:count]


def _empty_rows(count: int, width: int) -> Array:
    """Float32 [count, width] that starts on a cache line, so that a vector seldom straddles two."""
    values = np.empty(count * width + CACHE_LINE // 4, np.float32)
    start = -values.ctypes.data % CACHE_LINE // 4
    return values[start : start + count * width].reshape(count, width)
