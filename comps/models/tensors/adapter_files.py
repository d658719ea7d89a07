"""Reads the values of an adapter's tensors. Only the encoder and the stages import this."""

import math
from typing import NamedTuple

import numpy as np

from ...common.errors import VlmeshError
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

    def read(tensor: StoredTensor) -> Array:
        values = read_rows(adapter, tensor, range(tensor.shape[0])).astype(np.float32)
        if not np.isfinite(values).all():
            raise VlmeshError(f"tensor {tensor.name} holds values that are no numbers; did its training diverge?")
        return values

    with adapter.blamed():
        return LowRank(read(pair.a), read(pair.b) * np.float32(pair.scale))
