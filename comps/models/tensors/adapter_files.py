"""Reads the values of an adapter's tensors. Only the encoder and the stages import this."""

import math
from typing import NamedTuple

import numpy as np

from ...common.rpc.tensors import Array
from ..adapters import Adapter
from ..adapters.pairs import Pair
from ..files.header import StoredTensor
from .shards import TYPES


class LowRank(NamedTuple):
    """A weight gains b a. Both are float32, and the adapter's scale is part of b."""

    a: Array
    """[rank, inputs]."""

    b: Array
    """[outputs, rank]."""


def read_rows(adapter: Adapter, tensor: StoredTensor, rows: range) -> Array:
    """As a matrix, in the stored type."""
    dtype, width = TYPES[tensor.dtype], math.prod(tensor.shape[1:])
    row_bytes = width * dtype.itemsize
    data = adapter.stored_bytes(tensor, rows.start * row_bytes, rows.stop * row_bytes)
    return np.frombuffer(data, dtype).reshape(len(rows), width)


def read_pair(adapter: Adapter, pair: Pair) -> LowRank:
    """A convolution's kernel is flattened into the inputs."""
    with adapter.blamed():
        a, b = (read_rows(adapter, half, range(half.shape[0])).astype(np.float32) for half in (pair.a, pair.b))
    return LowRank(a, b * np.float32(pair.scale))
