"""A sequence and its images, as the batcher sees them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .guesses import Guesser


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
    """Until it yields a token it has the pipeline to itself, so that a failure can only be its own."""

    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_scheduled: int = 0
    """Tokens in steps that were sent."""

    num_computed: int = 0
    """Tokens in steps that came back."""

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

    scores: list[Any] = field(default_factory=list, init=False)
    pooled: list[float] = field(default_factory=list, init=False)
    history_sent: bool = field(default=False, init=False)
    guesser: Guesser = field(default_factory=Guesser, init=False)
    images_end: int = field(init=False)
    """From this position on it needs no image."""

    def __post_init__(self) -> None:
        self.images_end = max((image.end for image in self.images), default=0)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only the newest output token is left to compute, or is being computed."""
        return self.num_prompt_tokens < len(self.tokens) <= self.num_computed + 1

    @property
    def needs_every_row(self) -> bool:
        """Whether its result depends on more of the prompt than the keys and values that a cache could supply."""
        return self.scores_prompt or self.pooling == "mean"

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
