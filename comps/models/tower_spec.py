"""A vision transformer with its projector: what turns one tile into the decoder's embeddings."""

import math
from dataclasses import dataclass
from typing import Literal

from ..common.errors import VlmeshError
from .layer_spec import Dense, LayerSpec, NormSpec, Shape

CHANNELS = 3


@dataclass(frozen=True)
class PixelScale:
    """A tower sees (level / 255 - mean) / std of each channel."""

    mean: tuple[float, ...] = (0.0,) * CHANNELS
    std: tuple[float, ...] = (1.0,) * CHANNELS


@dataclass(frozen=True)
class Projector:
    """A linear map with no bias, or else an MLP."""

    output_size: int
    norm: NormSpec | None = None
    mlp: Dense | None = None

    def shapes(self, input_size: int) -> dict[str, Shape]:
        shapes = self.norm.shapes("norm", input_size) if self.norm else {}
        if self.mlp:
            return shapes | self.mlp.shapes(input_size, self.output_size)
        return shapes | {"out.weight": (self.output_size, input_size)}


@dataclass(frozen=True)
class TowerSpec:
    """Patches and their positions go through equal layers. Squares of them are then merged and projected."""

    layer: LayerSpec
    num_layers: int
    tile_size: int
    patch_size: int
    stored_side: int
    """Of the square of patches that the stored positions are for."""

    projector: Projector
    position_fit: Literal["floor", "bicubic"] = "bicubic"
    """How those are stretched to a tile's patches."""

    class_token: bool = False
    """One more row, with the first position. It takes part in attention and is then dropped."""

    final_norm: NormSpec | None = None
    merge_size: int = 1
    """The side of the square of patches that lie side by side, row by row, in one input of the projector."""

    by_columns: bool = False
    """Whether the tokens come column by column."""

    def __post_init__(self) -> None:
        if self.layer.mixer.sees != "tile":
            raise VlmeshError(f"a tower's layers must see their tile, and these see {self.layer.mixer.sees!r}")
        if not self.side or self.side % self.merge_size:
            raise VlmeshError(f"config.json: tiles of {self.tile_size} pixels do not divide into whole tokens")

    @property
    def side(self) -> int:
        """Of a tile, in patches. Pixels beyond the last whole one are not seen."""
        return self.tile_size // self.patch_size

    @property
    def num_rows(self) -> int:
        return self.side**2 + self.class_token

    @property
    def tokens_per_tile(self) -> int:
        return (self.side // self.merge_size) ** 2

    @property
    def merged_size(self) -> int:
        return self.layer.hidden_size * self.merge_size**2

    def shapes(self) -> dict[str, Shape]:
        """Its tensors by our names."""
        width = self.layer.hidden_size
        shapes: dict[str, Shape] = {
            "patches.weight": (width, CHANNELS, self.patch_size, self.patch_size),
            "patches.bias": (width,),
            "positions": (self.stored_side**2 + self.class_token, width),
        }
        if self.class_token:
            shapes["class_token"] = (width,)
        for number in range(self.num_layers):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in self.layer.shapes().items()}
        if self.final_norm:
            shapes |= self.final_norm.shapes("final_norm", width)
        return shapes | {f"projector.{name}": shape for name, shape in self.projector.shapes(self.merged_size).items()}

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @property
    def activation_values(self) -> int:
        """An upper estimate of those that are live at once for one tile. Attention is fused, so it has no scores."""
        rows = self.num_rows * (8 * self.layer.hidden_size + 2 * self.layer.mlp.size)
        return CHANNELS * self.tile_size**2 + rows + 3 * self.tokens_per_tile * self.projector.output_size
