"""Where the current request's time goes. Each moment belongs to one phase, so the phases add up to its duration."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Literal, get_args

Phase = Literal["waiting", "fetching", "encoding", "prompt", "answer"]
PHASES: tuple[Phase, ...] = get_args(Phase)

# Of phases under way at once, the first counts. A request is not held up by one choice while another gets ahead.
_PRECEDENCE: tuple[Phase, ...] = ("waiting", "answer", "prompt", "fetching", "encoding")


class Timings:
    """Images and choices, which overlap, `begin` and `end` their phases. All other time goes to that of `enter`."""

    def __init__(self) -> None:
        self.counts: Callable[[], Mapping[str, int]] = dict
        """Of tokens and images so far, once the request has a prompt. It may end at any moment."""

        self.adapter = ""
        """The one that answers the request, if any."""

        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._under_way = Counter[Phase]()
        self._otherwise: Phase = "waiting"
        self._started = self._counted_until = time.perf_counter()

    def enter(self, phase: Phase) -> None:
        self._count_time()
        self._otherwise = phase

    def begin(self, phase: Phase) -> None:
        self._count_time()
        self._under_way[phase] += 1

    def end(self, phase: Phase) -> None:
        self._count_time()
        self._under_way[phase] -= 1

    def seconds(self) -> Mapping[Phase, float]:
        self._count_time()
        return self._seconds

    def milliseconds(self) -> dict[str, float]:
        """Of each phase so far, and of the whole `duration`."""
        spans = [*self.seconds().items(), ("duration", self._counted_until - self._started)]
        return {name: round(1000 * seconds, 2) for name, seconds in spans}

    def summary(self) -> dict[str, float]:
        """As answers and the log have it."""
        return {**self.counts(), **{f"{name}_ms": value for name, value in self.milliseconds().items()}}

    def _count_time(self) -> None:
        earlier, self._counted_until = self._counted_until, time.perf_counter()
        phase = next((phase for phase in _PRECEDENCE if self._under_way[phase]), self._otherwise)
        self._seconds[phase] += self._counted_until - earlier


_current: ContextVar[Timings] = ContextVar("timings")


@contextlib.contextmanager
def measuring() -> Iterator[Timings]:
    """Around a request."""
    token = _current.set(timings := Timings())
    try:
        yield timings
    finally:
        timings.counts = dict  # the cycle would keep the request's images
        _current.reset(token)


def current() -> Timings:
    """Outside a request, one that nobody reads."""
    return _current.get(None) or Timings()


@contextlib.contextmanager
def during(phase: Phase) -> Iterator[None]:
    (timings := current()).begin(phase)
    try:
        yield
    finally:
        timings.end(phase)
