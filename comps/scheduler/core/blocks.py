"""The pool of KV blocks, and the prefix cache that lives in its free ones."""

import hashlib
from array import array
from collections import OrderedDict

from .sequence import Sequence


def _root(*scope: object) -> bytes:
    """Takes the place of the block before the first. With its prefix, no salt can spell what a block's hash covers."""
    return hashlib.sha256(b"the cache salt is " + repr(scope).encode()).digest()


class BlockPool:
    """Hands blocks to sequences. A published block is shared by reference count and never written again.

    Without prefix caching, only the sequences of one request share blocks.
    """

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._prefix_caching = prefix_caching
        self._users = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # published and unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def cached_until(self, sequence: Sequence) -> int:
        """How many tokens `admit` would find cached now."""
        return len(self._cached_prefix(sequence)) * self.block_size

    def common_until(self, sequence: Sequence, other: Sequence, start: int) -> int:
        """The end of the blocks from `start` on that `sequence` could take once `other` has published them."""
        index, end = start // self.block_size, min(self._most_hits(sequence), len(other.tokens) // self.block_size)
        while index < end and self._hash(sequence, index) == self._hash(other, index):
            index += 1
        return index * self.block_size

    def admit(self, sequence: Sequence) -> int | None:
        """Gives a sequence blocks for all its known tokens. Returns how many tokens are cached, or None if full."""
        hits = self._cached_prefix(sequence)
        num_new = self.blocks_for(len(sequence.tokens)) - len(hits)
        if num_new + sum(block in self._evictable for block in hits) > self.num_free:
            return None
        for block in hits:
            self._evictable.pop(block, None)
            self._users[block] += 1
        sequence.blocks = hits + [self._take() for _ in range(num_new)]
        return len(hits) * self.block_size

    def grow(self, sequence: Sequence, num_guesses: int = 0) -> bool:
        """Makes room for the sequence's newest token and for guesses after it, if there is any."""
        while len(sequence.blocks) < self.blocks_for(len(sequence.tokens) + num_guesses):
            if not self.num_free:
                return False
            sequence.blocks.append(self._take())
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers the blocks that were filled by computing tokens `start` to `end`."""
        for index in range(start // self.block_size, end // self.block_size):
            digest, block = self._hash(sequence, index), sequence.blocks[index]
            if digest not in self._block_of:
                self._block_of[digest], self._hash_of[block] = block, digest

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # a prefix is useless without its start, so its end goes first
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks = []

    def forget_unused(self) -> None:
        while self._evictable:
            self._empty.append(self._evict())

    def _take(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self._users[block] = 1
        return block

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def _most_hits(self, sequence: Sequence) -> int:
        """The last token is always computed, since its logits are needed."""
        return 0 if sequence.needs_every_row else (len(sequence.tokens) - 1) // self.block_size

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        for index in range(self._most_hits(sequence)):
            block = self._block_of.get(self._hash(sequence, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """Covers all that a block's keys and values depend on: the blocks before, its tokens and its image rows."""
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            end = start + self.block_size
            request = None if self._prefix_caching else sequence.request_id or sequence.id
            digest = hashlib.sha256(hashes[-1] if hashes else _root(sequence.cache_salt, request))
            digest.update(array("I", sequence.tokens[start:end]))
            digest.update(repr(sequence.image_slices(start, end)).encode())
            hashes.append(digest.digest())
        return hashes[index]
