"""Where a quantised matrix's columns go, so that a product meets whole runs of columns with one scale.

A row is cut into planes of equal width, none of which spans two groups. Groups that are scattered, as with act-order,
are brought together, and those that do not fill their last plane, as a rank's may not, are padded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .....common.rpc.tensors import Array

_RUNS = (128, 64, 32, 16)
_MOST_PADDING = 1.03  # for the sake of longer runs or wider planes


class Columns(NamedTuple):
    """Of each matrix in a stack."""

    width: int
    """Of a plane."""

    run: int
    """Groups start at multiples of this."""

    groups: Array
    """int32 [matrices, planes]."""

    sources: Array | None
    """int32 [matrices, planes * width]: the input at each place, or -1. None if all are in their own places."""


def arrange(stack: Sequence[Array], planes_per_word: int) -> Columns:
    """From the group of each column of each matrix."""
    sizes = [np.bincount(groups) for groups in stack]
    lengths = {run: max(int(_round_up(own[:-1], run).sum() + own[-1]) for own in sizes) for run in _RUNS}
    run = next(run for run in _RUNS if lengths[run] <= _MOST_PADDING * lengths[_RUNS[-1]])
    wide, narrow = (int(_round_up(lengths[run], width * planes_per_word)) for width in (32, 16))
    width, length = (32, wide) if run >= 32 and wide <= _MOST_PADDING * narrow else (16, narrow)

    sources, planes = np.full((len(stack), length), -1, np.int32), np.empty((len(stack), length // width), np.int32)
    for number, (groups, own) in enumerate(zip(stack, sizes, strict=True)):
        padded, order = _round_up(own, run), np.argsort(groups, kind="stable")
        starts = np.cumsum(padded) - padded
        shifts = starts - (np.cumsum(own) - own)
        sources[number, np.arange(len(groups)) + shifts[groups[order]]] = order
        planes[number] = np.searchsorted(starts, np.arange(0, length, width), side="right") - 1
    is_in_place = (sources[:, : len(stack[0])] == np.arange(len(stack[0]))).all()
    return Columns(width, run, planes, None if is_in_place else sources)


def _round_up(sizes: Array | int, multiple: int) -> Array:
    return np.asarray(-(-sizes // multiple) * multiple)
