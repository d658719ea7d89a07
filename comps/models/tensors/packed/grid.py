"""A stored tensor as a table of codes, scales or zero points, with a row for each output or block of outputs."""

from dataclasses import dataclass

import numpy as np

from ....common.errors import VlmeshError
from ....common.rpc.tensors import Array
from ...layer_spec import Shape
from ..shards import TYPES, Shards

_VALUES_IN_CACHE = 1 << 19
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True)
class Grid:
    name: str
    kinds: tuple[str, ...]
    """The types that it may be stored in."""

    shape: tuple[int, int]
    transposed: bool = False
    bits: int = 0
    """Of each value, if several are packed in one stored word, from its lowest bits up."""

    axis: int = 1
    """The table's axis along which a word's values lie."""

    interleaved: bool = False
    """Whether they are in AWQ's order."""

    lacks_ones: bool = False
    """Whether 1 was taken from each value. That is done to whole words, so a 0 has borrowed from its neighbour."""

    def check(self, shards: Shards, stack: Shape, implied_by: str) -> None:
        """`stack` has the number of experts, if the tensor holds a table for each."""
        shape, kind = shards[self.name].shape, shards[self.name].dtype
        if kind not in self.kinds:
            raise VlmeshError(f"tensor {self.name} is stored as {kind}; {implied_by} {' or '.join(self.kinds)}")
        wanted = stack + self._stored_shape
        if shape != wanted and not (wanted[-1] == 1 and _squeezed(shape) == _squeezed(wanted)):
            raise VlmeshError(f"tensor {self.name} has shape {list(shape)}; {implied_by} {list(wanted)}")

    def read(self, shards: Shards, expert: int, rows: range, columns: range) -> Array:
        """Packed values come as uint8. A tensor that is no stack is that of expert 0."""
        down, across = self._per_word
        result = np.empty((len(rows), len(columns)), np.uint8 if self.bits else TYPES[shards[self.name].dtype])
        step = max(_VALUES_IN_CACHE // len(columns), 64)
        with shards.mapped(self.name) as tensor:
            words = tensor.view(f"u{tensor.itemsize}").reshape(-1, *self._stored_shape)[expert]
            words = (words.T if self.transposed else words)[:, columns.start // across : -(-columns.stop // across)]
            for start in range(0, len(rows), step):
                own = rows[start : start + step]
                block = words[own.start // down : -(-own.stop // down)]
                # Turning it round is quick only once it lies close together.
                values = self._unpack(np.ascontiguousarray(block.copy("F") if self.transposed else block))
                values = values[own.start % down :, columns.start % across :][: len(own), : len(columns)]
                result[start : start + step] = values.view(result.dtype)
        return result

    @property
    def _per_word(self) -> tuple[int, int]:
        count = 8 * TYPES[self.kinds[0]].itemsize // self.bits if self.bits else 1
        return (1, count) if self.axis else (count, 1)

    @property
    def _stored_shape(self) -> Shape:
        shape = tuple(-(-size // count) for size, count in zip(self.shape, self._per_word, strict=True))
        return shape[::-1] if self.transposed else shape

    def _unpack(self, words: Array) -> Array:
        if not self.bits:
            return words
        if self.lacks_ones:
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        octets = words.view(np.uint8)
        if self.axis:
            return octets if self.bits == 8 else _nibbles(octets)
        count = self._per_word[0]
        values = np.empty((len(words), count, words.shape[1]), np.uint8)
        for place, row in enumerate(_AWQ_ORDER if self.interleaved else range(count)):
            values[:, row] = words >> (self.bits * place)
        values &= (1 << self.bits) - 1
        return values.reshape(-1, words.shape[1])


def _nibbles(octets: Array) -> Array:
    pairs = octets.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
