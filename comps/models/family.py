"""What a model family tells the services about a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from ..common.errors import BadInputError
from ..common.settings import Float
from ..v1.sequence_pb2 import Grid, TileLayout
from .chat_format import ChatFormat
from .config import Json
from .quantisation.scheme import Scheme
from .spec import EMBEDDING, HEAD, DecoderSpec
from .tower_spec import PixelScale, TowerSpec
from .video import UsualFrames, VideoFormat

_USUAL_TILE_SIZE = 560  # the largest that a known model has


class ProcessorOptions(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The keys of `mm_processor_kwargs` that a family obeys."""

    @classmethod
    def read(cls, values: Json) -> Self:
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name, cause = ".".join(map(str, ("mm_processor_kwargs", *first["loc"]))), first["msg"]
            if first["type"] == "extra_forbidden":
                cause = f"not supported, or given twice; this model takes {', '.join(cls.model_fields) or 'none'}"
            raise BadInputError(f"{name[:200]}: {cause.removeprefix('Value error, ')}") from None


class Vision(ABC):
    """How images become tiles, and how tiles appear in a prompt."""

    tower: str
    """Names the tower in the vision encoder: one of ours, or an entry point in `vlmesh.towers`."""

    tensor_prefixes: tuple[str, ...]
    """Checkpoint tensors under these prefixes belong to the encoder."""

    marker: str
    """What the chat format writes for an image."""

    placeholder: str
    """The token whose embedding an image row replaces."""

    frame_tokens: tuple[str, ...] = ()
    """Other tokens that `expand` writes, if a tokenizer might lack them or not mark them as special."""

    text_turns_as_strings: bool = False
    """Whether the chat template wants a message without images as one string, and not as a list of parts."""

    published_dtype = "float32"
    """What config.json names, and so what transformers computes in."""

    is_quantised = False
    """Whether some of its matrices are known to be stored so. They load dequantised."""

    is_adapted = False
    """Whether the model is an adapter that changes the tower's weights."""

    video = VideoFormat()
    """By default a video's frames are pictures."""

    usual_frames = UsualFrames()
    """The server's own choice, which goes before the publisher's."""

    max_page_dpi: float | None = None
    """Unless a request asks for more, a PDF's page is drawn no finer, however many pixels the tower would take."""

    pixel_scale = PixelScale()
    spec: TowerSpec | None = None
    """Set by `describe`. A tower without one has code of its own, and is planned as one in torch."""

    num_parameters: int
    """Of the tower's layers that run, and of the projector."""

    activation_values: int
    """An upper estimate of the values that are live at once while one tile is encoded."""

    def describe(self, spec: TowerSpec) -> None:
        self.spec, self.num_parameters, self.activation_values = spec, spec.num_parameters, spec.activation_values

    def with_options(self, values: Json) -> Self:
        """As `mm_processor_kwargs` would have it. They change only layouts, so the same tower cuts the tiles."""
        ProcessorOptions.read(values)
        return self

    def grid(self, layout: TileLayout) -> Grid | None:
        """How the image's tokens lie, for a decoder whose positions have three axes."""
        return None

    @abstractmethod
    def layout(self, width: int, height: int, max_tiles: int | None) -> TileLayout:
        """The publisher's tiling of an upright image, coarsened until it has at most `max_tiles` tiles.

        With the image, the layout must decide the tiles' pixels: cache keys rely on it.
        """

    def canvas(self, layout: TileLayout) -> tuple[int, int]:
        """The width and height of what the tower sees of an image. A PDF's page is drawn large enough to fill it."""
        side = self.spec.tile_size if self.spec else _USUAL_TILE_SIZE
        return (layout.columns or 1) * side, (layout.rows or 1) * side

    @abstractmethod
    def expand(self, layout: TileLayout) -> str:
        """The text that takes the marker's place, with one placeholder for each embedding row.

        With cross-attention there is one for the whole image.
        """


@dataclass(frozen=True)
class Fusion:
    """Projections of a layer that are stored as one tensor.

    Its rows come in equal groups, and each group holds the next share of every module, in this order.
    """

    modules: tuple[str, ...]
    num_groups: PositiveInt = 1


@dataclass(frozen=True)
class Model:
    """A checkpoint in our terms."""

    decoder: DecoderSpec
    stored_names: Callable[[str], tuple[str, ...]]
    """From one of `DecoderSpec.tensors` to the names that it may be stored under, best first."""

    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    vision: Vision | None = None
    fusions: tuple[Fusion, ...] = ()
    chat_format: ChatFormat | None = None
    """Takes the place of the checkpoint's chat template."""

    prefers_sentencepiece: bool = False
    """Whether tokenizer.model overrules a tokenizer.json that lies beside it."""

    stop_strings: tuple[str, ...] = ()
    """Texts that end a chat answer and are no single tokens."""

    sampling_defaults: dict[str, float] = field(default_factory=dict, hash=False)
    """From generation_config.json, by the names of the API."""

    stored_int8: bool = False
    """Whether the checkpoint is an OpenVINO IR with 8-bit weights."""

    logit_bias: dict[NonNegativeInt, float] = field(default_factory=dict, hash=False)
    """Added to the logits of every answer."""

    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    """The limits of an answer, and of prompt and answer together, for a request that gives none."""

    pooling: Literal["last", "mean"] = "last"
    normalises: bool = True
    """Whether embeddings are scaled to length 1."""

    stored_dtype: Float = "float32"
    """Of the decoder's matrices, unless `stored_int8`, and but for those with `schemes`."""

    quant_method: str = ""
    """As in awq, if the checkpoint has settings for quantised weights."""

    schemes: dict[str, Scheme] = field(default_factory=dict, hash=False)
    """Of the tensors of `DecoderSpec.tensors` that are stored quantised. Memory is planned by it, and nothing read."""

    unused_prefixes: tuple[str, ...] = ()
    """Checkpoint tensors under these prefixes play no part in what is served, such as those for sound."""

    unused_parameters: NonNegativeInt = 0
    """Those of them that transformers builds, and so counts in the model's size."""

    adapter_parameters: tuple[NonNegativeInt, ...] = ()
    """Of all the adapters that are served, if any: for each layer, and then for the head. A family leaves it alone."""

    @property
    def is_tied(self) -> bool:
        """Whether one stored tensor may serve as both the embedding and the head."""
        return not set(self.stored_names(EMBEDDING)).isdisjoint(self.stored_names(HEAD))

    @property
    def required_tokens(self) -> tuple[str, ...]:
        """Control tokens without which no prompt can be written."""
        images = (self.vision.placeholder, *self.vision.frame_tokens) if self.vision else ()
        return images + (self.chat_format.tokens if self.chat_format else ())

    @property
    def reserved_strings(self) -> tuple[str, ...]:
        """What has a meaning in a prompt, be it a token or not, and so must stay text when a user types it."""
        marker = tuple(filter(None, (self.vision.marker, self.vision.video.marker))) if self.vision else ()
        return self.required_tokens + marker + (self.chat_format.stop_tokens if self.chat_format else ())
