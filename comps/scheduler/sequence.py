"""A sequence and its images, as the core sees them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple


class ImageSlice(NamedTuple):
    key: str
    image_row: int
    position: int
    num_rows: int


@dataclass(frozen=True)
class Image:
    key: str
    encoder: str
    runs: tuple[range, ...]
    """The prompt positions that take the image's rows, in order."""

    @cached_property
    def num_rows(self) -> int:
        return sum(map(len, self.runs))

    @property
    def end(self) -> int:
        return self.runs[-1].stop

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

    tenure: int = 0
    """Goes up whenever the sequence loses its blocks, which voids its chunks in flight."""

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only the newest output token is left to compute, or is being computed."""
        return self.num_output_tokens > 0 and self.num_computed >= len(self.tokens) - 1

    def image_slices(self, start: int, end: int) -> list[ImageSlice]:
        return [piece for image in self.images if image.end > start for piece in image.slices(start, end)]
