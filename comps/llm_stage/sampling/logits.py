"""A step's logits, which stay where they were computed. Only tokens and the logprobs asked for leave them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...common.rpc.tensors import Array
from ...v1.sequence_pb2 import Logprobs, Sampling
from . import gumbel
from .rules import Edits


class Pick(NamedTuple):
    row: int
    sampling: Sampling
    position: int
    """The number of tokens before the one to pick."""

    edits: Edits | None = None


class Score(NamedTuple):
    row: int
    token_id: int
    num_top: int


class Logits(Protocol):
    """Logits that are not finite raise FloatingPointError."""

    vocab_size: int

    def pick(self, picks: Sequence[Pick]) -> list[int]: ...

    def logprobs(self, scores: Sequence[Score]) -> list[Logprobs]: ...

    def select(self, rows: Sequence[int]) -> "Logits": ...


class HostLogits(Logits):
    def __init__(self, rows: Array) -> None:
        """[rows, vocabulary] in float32."""
        self._rows, self.vocab_size = rows, rows.shape[1]

    def pick(self, picks: Sequence[Pick]) -> list[int]:
        return [
            gumbel.sample(edits.apply(self._rows[row]) if edits else self._rows[row], sampling, position)
            for row, sampling, position, edits in picks
        ]

    def logprobs(self, scores: Sequence[Score]) -> list[Logprobs]:
        return [gumbel.logprobs(self._rows[row], token_id, num_top) for row, token_id, num_top in scores]

    def select(self, rows: Sequence[int]) -> "HostLogits":
        return HostLogits(self._rows[list(rows)])
