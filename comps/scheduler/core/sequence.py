"""A sequence and its images, as the batcher sees them."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .guesses import Guesser
from .positions import Grid, Positions


class ImageSlice(NamedTuple):
    key: str
    image_row: int
    position: int
    num_rows: int


class View(NamedTuple):
    positions: range
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Image:
    key: str
    encoder: str
    runs: tuple[range, ...]
    """The prompt positions that take the image's rows, in order."""

    cross_rows: int = 0
    """If its rows replace no embeddings but are attended to: their number. `runs` is then its one token."""

    seen_from: range = range(0)
    """The positions that attend to those rows."""

    two_way: bool = False
    """Whether the tokens of each run see each other both ways, and so are computed together."""

    grid: Grid | None = None
    """If positions have three axes. It then has one run."""

    @cached_property
    def num_rows(self) -> int:
        return self.cross_rows or sum(map(len, self.runs))

    @property
    def end(self) -> int:
        """From this position on it is not needed."""
        return self.seen_from.stop if self.cross_rows else self.runs[-1].stop

    def first_use(self, start: int, end: int) -> int:
        """The first position from `start` on that needs it, or else `end`."""
        ranges = (self.seen_from,) if self.cross_rows else self.runs
        return min(next((max(run.start, start) for run in ranges if run.stop > start), end), end)

    def row_at(self, position: int) -> int:
        """The first of its rows that is needed from this position on."""
        return 0 if self.cross_rows else sum(len(range(run.start, min(run.stop, position))) for run in self.runs)

    def slices(self, start: int, end: int) -> Iterator[ImageSlice]:
        row = 0
        for run in self.runs:
            low, high = max(run.start, start), min(run.stop, end)
            if low < high:
                yield ImageSlice(self.key, row + low - run.start, low, high - low)
            row += len(run)


@dataclass(eq=False)
class Sequence:
    """Computed tokens catch up with known tokens: there is no prefill or decode phase.

    Always num_computed <= num_scheduled <= len(tokens).
    """

    id: int
    tokens: list[int]
    """The prompt, then the accepted output."""

    num_prompt_tokens: int
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    images: tuple[Image, ...] = ()
    sampling: Any = None
    """Passed through to the stages."""

    isolated: bool = False
    """Until it yields a token it has the pipeline to itself and reads no cache, so a failure can only be its own."""

    num_scheduled: int = 0
    """Tokens in steps that were sent."""

    num_computed: int = 0
    """Tokens in steps that came back."""

    num_repeated: int = 0
    """Right guesses that are computed again, since a recurrent state takes in no guess."""

    num_cached: int | None = None
    """Prompt tokens that the prefix cache held at first admission."""

    num_evictions: int = 0
    """Times that it has lost its blocks. Each voids its chunks in flight."""

    rules: Any = None
    """Passed through to the last stage, with the tokens so far, at first and after each eviction."""

    scores_prompt: bool = False
    """Until the prompt's scores have been given out."""

    pooling: Literal["mean", "last"] | None = None

    cache_salt: str = ""
    """It shares blocks only with sequences that have the same."""

    request_id: str = ""

    adapter: str = ""
    """Passed through to the stages."""

    adapter_digest: str = ""
    """It shares blocks only with sequences that have the same. A name would not do, as its files may change."""

    is_running: bool = field(default=False, init=False)
    block_hashes: list[bytes] = field(default_factory=list, init=False)
    scores: list[Any] = field(default_factory=list, init=False)
    pooled: list[float] = field(default_factory=list, init=False)
    history_sent: bool = field(default=False, init=False)
    guesser: Guesser = field(default_factory=Guesser, init=False)
    images_end: int = field(init=False)
    """From this position on it needs no image."""

    positions: Positions | None = field(init=False)
    """Unless a token's index is its position."""

    _two_way_runs: list[range] = field(init=False)

    def __post_init__(self) -> None:
        self.images_end = max((image.end for image in self.images), default=0)
        self._two_way_runs = [run for image in self.images if image.two_way for run in image.runs]
        grids = [(image.runs[0], image.grid) for image in self.images if image.grid]
        self.positions = Positions(grids) if grids else None

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only the newest output token is left to compute, or is being computed."""
        return self.num_prompt_tokens < len(self.tokens) <= self.num_computed + self.num_repeated + 1

    @property
    def skips_cache(self) -> bool:
        """Scores and a mean depend on more of the prompt than a cache has. A suspect may have met corrupt blocks."""
        return self.scores_prompt or self.pooling == "mean" or self.isolated

    def run_around(self, position: int) -> range:
        """The two-way run that a cut before this token would part, or else an empty range at it."""
        runs = self._two_way_runs
        index = bisect.bisect_left(runs, position, key=lambda run: run.start) if runs else 0
        return runs[index - 1] if index and position < runs[index - 1].stop else range(position, position)

    def two_way_runs(self, start: int, end: int) -> list[range]:
        return [run for run in self._two_way_runs if start <= run.start < end]

    def views(self, start: int, end: int) -> list[View]:
        """The stretches between two positions that attend to images, each with those that it sees."""
        images = [image for image in self.images if image.cross_rows and image.first_use(start, end) < end]
        edges = sorted({min(max(edge, start), end) for i in images for edge in (i.seen_from.start, i.seen_from.stop)})
        views = (
            View(range(low, high), tuple(image.key for image in images if low in image.seen_from))
            for low, high in itertools.pairwise(edges)
        )
        return [view for view in views if view.keys]

    def image_slices(self, start: int, end: int) -> list[ImageSlice]:
        return [piece for image in self.images if image.end > start for piece in image.slices(start, end)]

    def image_marks(self, start: int, end: int) -> list[tuple[ImageSlice, Grid | None]]:
        """All that images bring to the rows between two positions."""
        return [(piece, image.grid) for image in self.images if image.end > start for piece in image.slices(start, end)]
