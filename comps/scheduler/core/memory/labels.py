"""Labels name what a unit holds by all that its content depends on, so they stay true when their epoch has ended."""

import hashlib
from array import array
from collections.abc import Mapping
from collections.abc import Sequence as List
from typing import NamedTuple

from ..sequence import Sequence

HEAD_BYTES = 32
ROW_BYTES = 4


class Labels(NamedTuple):
    """For each pool, by unit."""

    blocks: Mapping[int, bytes] = {}
    window_blocks: Mapping[int, bytes] = {}
    states: Mapping[int, bytes] = {}


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def common_labels(stages: List[Labels]) -> Labels:
    """What all these stages hold. One may have fewer of a block's rows than another, as a mirror that lagged does."""
    return Labels(*map(_common, zip(*stages, strict=True)))


def _common(stages: List[Mapping[int, bytes]]) -> dict[int, bytes]:
    common = {}
    for unit, label in stages[0].items():
        labels = {stage.get(unit, b"") for stage in stages}
        if len(labels) == 1:
            common[unit] = label
        elif len(shortest := min(labels, key=len)) > HEAD_BYTES and all(other.startswith(shortest) for other in labels):
            common[unit] = shortest
    return common


class Chain:
    """A block's label is a head, which covers the blocks before it and its own images, and then its tokens.

    Without prefix caching the chain starts from the request's id, so only the sequences of one request share.
    """

    def __init__(self, block_size: int, prefix_caching: bool) -> None:
        self.block_size = block_size
        self._prefix_caching = prefix_caching

    def label(self, sequence: Sequence, index: int, end: int) -> bytes:
        """Of a block's rows before position `end`, which lies in it or at its end."""
        start = index * self.block_size
        head = self.digest(sequence, index - 1) if index else self._root(sequence)
        if start < sequence.images_end and (rows := sequence.image_marks(start, start + self.block_size)):
            head = digest(b"with images " + head + repr(rows).encode())
        return head + array("I", sequence.tokens[start:end]).tobytes()

    def digest(self, sequence: Sequence, index: int) -> bytes:
        """Of a full block's label. It also labels the state after that block."""
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            hashes.append(digest(self.label(sequence, len(hashes), (len(hashes) + 1) * self.block_size)))
        return hashes[index]

    def _root(self, sequence: Sequence) -> bytes:
        """With its prefix, no salt can spell what a block's label covers."""
        request = None if self._prefix_caching else sequence.request_id or sequence.id
        root = digest(b"the cache salt is " + repr((sequence.cache_salt, request)).encode())
        return digest(b"with the adapter " + root + sequence.adapter_digest.encode()) if sequence.adapter else root
