"""A made-up language in which each word is one token."""

import itertools
import random
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL = ["<|im_start|>", "<|im_end|>"]
_NUM_BYTES = 256


def words(vocabulary: int) -> list[str]:
    """Shortest first, so that each is an earlier one and a letter."""
    spellings = (letters for n in itertools.count(1) for letters in itertools.product(string.ascii_lowercase, repeat=n))
    return list(map("".join, itertools.islice(spellings, vocabulary - _NUM_BYTES - len(CONTROL))))


def tokenizer(vocabulary: int) -> Tokenizer:
    tokens = ["Ġ" + word for word in words(vocabulary)]
    ids = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + tokens)}
    result = Tokenizer(models.BPE(ids, [(token[:-1], token[-1]) for token in tokens]))
    result.pre_tokenizer, result.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    result.add_special_tokens(CONTROL)
    return result


class Prompts:
    """No word comes twice in one, and no two are alike, so that neither a cache nor a guess can help."""

    def __init__(self, vocabulary: int) -> None:
        self._words, self._rng = words(vocabulary), random.Random(0)

    def text(self, length: int) -> str:
        return "".join(" " + word for word in self._rng.sample(self._words, length))

    def token_ids(self, length: int) -> list[int]:
        return self._rng.sample(range(_NUM_BYTES, _NUM_BYTES + len(self._words)), length)
