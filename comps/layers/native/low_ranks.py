"""Turns LoRA adapters into the terms that the kernels add to products."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...common.rpc.tensors import BFLOAT16, Array
from ...kernels.api import Pointer, ffi
from ...kernels.library import FORMATS, Kernels
from ...kernels.memory import reserve
from ..ops import Linear
from .packing import Weights

_SLAB_BYTES = 64 << 20  # terms are small, and share huge pages


class Factors(Protocol):
    """One adapter's, by the names of the weights that it changes."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> tuple[Array, Array]:
        """a [rank, inputs] and b [outputs, rank], in float32. The weight gains b a."""


class LowRankPacker:
    def __init__(self, kernels: Kernels, weights: Weights, adapters: Sequence[Factors]) -> None:
        self._library, self._weights, self._adapters = kernels.library, weights, adapters
        self._free: Array = np.empty(0, np.uint8)
        self.kept: list[Pointer] = []
        """What it hands out points into these."""

        self.num_bytes = 0

    def pack(self, linear: Linear, matrix: Pointer) -> Pointer:
        """An array with each adapter's LowRank for the matrix of these modules, or NULL if none changes it."""
        names = [f"{module}.weight" for module in linear.modules]
        if not any(name in adapter for adapter in self._adapters for name in names):
            return ffi.NULL
        low_ranks = ffi.new("LowRank[]", len(self._adapters))
        for low_rank, adapter in zip(low_ranks, self._adapters, strict=True):
            terms, first = ffi.new("Term[]", len(names)), 0
            for name in names:
                shape = self._weights.shape(name)[0], matrix.num_inputs
                if name in adapter:
                    term = terms + low_rank.num_terms
                    term.is_value, term.first_output = divmod(first, matrix.num_outputs)
                    self._fill(term, name, shape, *adapter.read(name))
                    low_rank.num_terms += 1
                first += shape[0]
            low_rank.terms = terms
            self.kept.append(terms)
        self.kept.append(low_ranks)
        return low_ranks

    def _fill(self, term: Pointer, name: str, shape: tuple[int, int], a: Array, b: Array) -> None:
        if not len(a) or (b.shape, a.shape) != ((shape[0], len(a)), (len(a), shape[1])):
            raise ValueError(f"factors of shapes {b.shape} and {a.shape} do not fit {name} of shape {shape}")
        a, b = _narrowest(a), _narrowest(b)
        term.rank, (term.num_outputs, term.num_inputs) = len(a), shape
        term.a_format, term.b_format = FORMATS[a.dtype], FORMATS[b.dtype]
        term.data = self._take(self._library.term_bytes(term))
        self._library.term_pack(term, *(ffi.from_buffer(each.view(np.uint8)) for each in (a, b)))

    def _take(self, num_bytes: int) -> Pointer:
        if num_bytes > len(self._free):
            self._free = reserve(max(num_bytes, _SLAB_BYTES))
        self.kept.append(ffi.from_buffer("uint8_t[]", self._free[:num_bytes]))
        self._free, self.num_bytes = self._free[num_bytes:], self.num_bytes + num_bytes
        return self.kept[-1]


def _narrowest(values: Array) -> Array:
    """In 16 bits if that changes none of them."""
    values = np.ascontiguousarray(values, np.float32)
    for dtype in (BFLOAT16, np.dtype(np.float16)):
        with np.errstate(over="ignore"):
            narrow: Array = values.astype(dtype)
        if np.array_equal(narrow.astype(np.float32), values):
            return narrow
    return values
