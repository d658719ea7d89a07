"""Measurements taken in turns, and their medians."""

import statistics
import sys
from collections.abc import Callable, Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


class Figure(list[float]):
    """One value per round."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __truediv__(self, other: "Figure") -> "Figure":
        """Round by round, since a machine's speed drifts."""
        return Figure(a / b for a, b in zip(self, other, strict=True))

    def __format__(self, spec: str) -> str:
        if len(self) == 1:
            return f"{self.median:{spec}}"
        return f"{self.median:{spec}} ({min(self):{spec}} to {max(self):{spec}})"


def in_turns(rounds: int, contestants: dict[Key, Callable[[], float]], warm_up: bool = True) -> dict[Key, Figure]:
    """Every other round goes in reverse, so that nobody always follows the same neighbour."""
    figures = {key: Figure() for key in contestants}
    for number in range(-warm_up, rounds):
        for key in list(contestants)[:: -1 if number % 2 else 1]:
            value = contestants[key]()
            figures[key] += [value] * (number >= 0)
        print(f"round {number + 1} of {rounds}", file=sys.stderr, flush=True)
    return figures
