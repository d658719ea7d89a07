"""Keeps what users type from being read as control tokens."""

import re
from collections.abc import Iterable

# A lone surrogate. No valid Unicode holds one, so no request can.
_BREAK = "\udfff"


class ControlTokens:
    """Finds control tokens in a prompt, except where `shield` has broken them up."""

    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._prefixes = {token[:end] for token in longest_first for end in range(1, len(token))}
        self._longest = max(map(len, longest_first), default=0)

    def shield(self, text: str) -> str:
        """Breaks up each control token that starts in this text, or could with the help of what follows it."""
        starts, match = set(), self.pattern.search(text)
        while match:
            starts.add(match.start())
            match = self.pattern.search(text, match.start() + 1)
        for end in {len(text), len(text.rstrip())}:  # templates may trim a message
            starts.update(at for at in range(max(end - self._longest, 0), end) if text[at:end] in self._prefixes)
        cuts = [0, *(start + 1 for start in sorted(starts)), len(text)]
        return _BREAK.join(text[cuts[index] : cuts[index + 1]] for index in range(len(cuts) - 1))

    @staticmethod
    def unshield(text: str) -> str:
        return text.replace(_BREAK, "")
