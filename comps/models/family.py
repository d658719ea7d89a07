"""What a model family tells the services about a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ..v1.sequence_pb2 import TileLayout
from .spec import DecoderSpec


class Vision(ABC):
    """How images become tiles, and how tiles appear in a prompt."""

    tower: str
    """Names the tower in the vision encoder."""

    tensor_prefixes: tuple[str, ...]
    """Checkpoint tensors under these prefixes belong to the encoder."""

    marker: str
    """What the chat format writes for an image."""

    placeholder: str
    """The token whose embedding an image row replaces."""

    @abstractmethod
    def layout(self, width: int, height: int, max_tiles: int | None) -> TileLayout:
        """The publisher's tiling of an upright image, coarsened until it has at most `max_tiles` tiles.

        With the image, the layout must decide the tiles' pixels: cache keys rely on it.
        """

    @abstractmethod
    def expand(self, layout: TileLayout) -> str:
        """The text that takes the marker's place, with one placeholder for each embedding row."""


@dataclass(frozen=True)
class Model:
    """A checkpoint in our terms."""

    decoder: DecoderSpec
    stored_names: Callable[[str], tuple[str, ...]]
    """From one of `DecoderSpec.tensors` to the names that it may be stored under, best first."""

    stop_token_ids: tuple[int, ...] = ()
    vision: Vision | None = None
