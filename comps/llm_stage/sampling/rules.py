"""A sequence's bias, penalties and limits on its tokens, as `Rules` in proto/vlmesh/v1/sequence.proto defines them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ...common.errors import BadInputError
from ...common.rpc.tensors import Array
from ...v1.stage_pb2 import History
from .grammar import Grammars
from .masks import Masks


class Changes(NamedTuple):
    """A float32 amount for each of some tokens, none of which is listed twice."""

    token_ids: Array
    amounts: Array


_NO_CHANGES = Changes(np.empty(0, np.int64), np.empty(0, np.float32))


class Edits(NamedTuple):
    """What the rules do to one row of logits, in this order."""

    added: Changes
    divided: Changes
    """A negative logit is multiplied instead."""

    subtracted: Changes
    allowed: Array | None
    """A bool for each token."""

    @classmethod
    def for_trial(cls, vocab_size: int) -> "Edits":
        """One of each kind. Together they leave the logits as they are, but for rounding."""
        one = Changes(np.zeros(1, np.int64), np.ones(1, np.float32))
        return cls(one, one, one, np.ones(vocab_size, bool))

    def apply(self, logits: Array) -> Array:
        logits = logits.copy()
        logits[self.added.token_ids] += self.added.amounts
        seen, penalty = self.divided
        with np.errstate(over="ignore"):
            new = np.where((old := logits[seen]) > 0, old / penalty, old * penalty)
        logits[seen] = np.nan_to_num(new, nan=np.nan)  # an extreme penalty must not look like broken logits
        logits[self.subtracted.token_ids] -= self.subtracted.amounts
        if self.allowed is not None:
            np.putmask(logits, ~self.allowed, -np.inf)
        return logits


class RuleState:
    """All of it follows from the History, so a replacement stage arrives at the same state."""

    def __init__(self, history: History, vocab_size: int, grammars: Grammars) -> None:
        self._rules = rules = history.rules
        biased = np.fromiter(rules.logit_bias, np.int64)
        if (biased >= vocab_size).any():
            raise BadInputError(f"logit_bias has token id {biased.max()}, outside the vocabulary of {vocab_size}")
        if (last := max(history.output_ids, default=0)) >= vocab_size:  # on a GPU its penalty would hit another row
            raise BadInputError(f"the output has token id {last}, outside the vocabulary of {vocab_size}")
        self._added = Changes(biased, np.array([rules.logit_bias[token] for token in biased.tolist()], np.float32))
        self._seen = {token_id for token_id in (*history.prompt_ids, *history.output_ids) if token_id < vocab_size}
        self._seen_ids = np.fromiter(self._seen, np.int64)
        self._counts: Counter[int] = Counter()
        self._masks = Masks(rules, vocab_size, grammars)
        for token_id in history.output_ids:
            self.accept(token_id)

    def edits(self) -> Edits:
        rules, divided, subtracted = self._rules, _NO_CHANGES, _NO_CHANGES
        if rules.repetition_penalty not in (0, 1):
            divided = Changes(self._seen_ids, np.full(len(self._seen_ids), rules.repetition_penalty, np.float32))
        if rules.frequency_penalty or rules.presence_penalty:
            amounts = np.fromiter(self._counts.values(), np.float32) * rules.frequency_penalty + rules.presence_penalty
            subtracted = Changes(np.fromiter(self._counts, np.int64), amounts)
        return Edits(self._added, divided, subtracted, self._masks.allowed())

    def accept(self, token_id: int) -> None:
        if token_id not in self._seen:
            self._seen.add(token_id)
            self._seen_ids = np.append(self._seen_ids, token_id)
        self._counts[token_id] += 1
        self._masks.accept(token_id)
