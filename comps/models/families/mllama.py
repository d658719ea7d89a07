"""Llama-3.2-Vision: a Llama decoder in which some layers attend to images, and a tower that sees all tiles at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from ...common.errors import VlmeshError
from ...v1.sequence_pb2 import TileLayout
from .. import llama
from ..checkpoint import Checkpoint
from ..config import Json, parse
from ..family import Model, Vision
from ..names import Placement
from .vit import CLIP_MEAN, CLIP_STD, PixelConfig, Resample, VitConfig

Grid = tuple[int, int]
"""Rows and columns of tiles."""

_EXTRA_EMBEDDINGS = 8  # <|image|> is the first of them
_PLACEMENT = Placement(("language_model.model.", "model.language_model."), ("language_model.", ""), tied=False)
_CROSS_MODULES = {
    "q": "cross_attn.q_proj",
    "k": "cross_attn.k_proj",
    "v": "cross_attn.v_proj",
    "out": "cross_attn.o_proj",
    "q_norm": "cross_attn.q_norm",
    "k_norm": "cross_attn.k_norm",
    "attention_gate": "cross_attn_attn_gate",
    "mlp_gate": "cross_attn_mlp_gate",
}
# Where transformers' defaults for this decoder differ from those for Llama.
_TEXT_DEFAULTS = {
    "num_hidden_layers": 40,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


def _grids(max_tiles: int) -> list[Grid]:
    return [(rows, columns) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]


class _Size(BaseModel):
    height: PositiveInt = 224
    width: PositiveInt = 224


class _Preprocessor(PixelConfig):
    size: _Size = _Size()
    max_image_tiles: PositiveInt = 4
    do_resize: Literal[True] = True
    do_pad: Literal[True] = True
    resample: Resample = 2  # bilinear


class _Tower(VitConfig):
    hidden_size: PositiveInt = 1280
    intermediate_size: PositiveInt = 5120
    num_hidden_layers: PositiveInt = 32
    num_global_layers: NonNegativeInt = 8
    num_attention_heads: PositiveInt = Field(16, alias="attention_heads")
    image_size: PositiveInt = 448
    patch_size: PositiveInt = 14
    max_num_tiles: PositiveInt = 4
    vision_output_dim: PositiveInt = 7680
    intermediate_layers_indices: list[NonNegativeInt] = Field([3, 7, 15, 23, 30])
    supported_aspect_ratios: list[Grid] = _grids(4)


class _Text(BaseModel):
    cross_attention_layers: list[NonNegativeInt] = list(range(3, 40, 5))


class _Config(BaseModel):
    text_config: _Text = _Text()
    vision_config: _Tower = _Tower()


class MllamaVision(Vision):
    """Fits the image, in proportion, into the top left of a grid of tiles. One token stands for it in the prompt."""

    tower = "mllama"
    tensor_prefixes = ("vision_model.", "multi_modal_projector.", "model.vision_model.", "model.multi_modal_projector.")
    marker = placeholder = "<|image|>"
    text_turns_as_strings = True  # the published template would print a system message's list of parts
    resample: Resample

    def __init__(self, tile_size: int, max_tiles: int, rows_per_tile: int) -> None:
        self.tile_size = tile_size
        self.max_tiles = max_tiles
        self.rows_per_tile = rows_per_tile

    def layout(self, width: int, height: int, max_tiles: int | None) -> TileLayout:
        def cost(grid: Grid) -> tuple[bool, float, int]:
            """The least enlargement is best, or else the least reduction; then the fewest tiles."""
            scale = min(grid[0] * self.tile_size / height, grid[1] * self.tile_size / width)
            return scale < 1, scale if scale >= 1 else -scale, grid[0] * grid[1]

        rows, columns = min(_grids(min(max_tiles or self.max_tiles, self.max_tiles)), key=cost)
        if (num_tiles := rows * columns) == 1:
            rows = columns = 0
        return TileLayout(rows=rows, columns=columns, num_tiles=num_tiles, num_tokens=num_tiles * self.rows_per_tile)

    def expand(self, layout: TileLayout) -> str:
        return self.placeholder


def _preprocessor_config(checkpoint: Checkpoint) -> Json:
    """Without a file for it, that of the published models with the tower's own tiles."""
    if stored := checkpoint.image_processor_config():
        return stored
    tower = parse(_Config, checkpoint.json("config.json"), "config.json").vision_config
    size = {"height": tower.image_size, "width": tower.image_size}
    statistics = {"image_mean": list(CLIP_MEAN), "image_std": list(CLIP_STD)}
    return {"size": size, "max_image_tiles": tower.max_num_tiles, **statistics}


def _check_tower(tower: _Tower, images: _Preprocessor) -> None:
    """All of this would otherwise fail at the first image."""
    if {images.size.height, images.size.width} != {tower.image_size} or images.max_image_tiles > tower.max_num_tiles:
        raise VlmeshError(
            f"preprocessor_config.json cuts up to {images.max_image_tiles} tiles of {images.size.width}x"
            f"{images.size.height}, but config.json's tower takes {tower.max_num_tiles} of {tower.image_size} squared"
        )
    if missing := [grid for grid in _grids(images.max_image_tiles) if grid not in tower.supported_aspect_ratios]:
        raise VlmeshError(f"config.json: supported_aspect_ratios lacks {list(missing[0])}")
    if (last := max(tower.intermediate_layers_indices, default=0)) >= tower.num_hidden_layers:
        raise VlmeshError(f"config.json: intermediate_layers_indices has {last}, of {tower.num_hidden_layers} layers")
    if tower.vision_output_dim != (width := (1 + len(tower.intermediate_layers_indices)) * tower.hidden_size):
        raise VlmeshError(f"config.json: vision_output_dim is {tower.vision_output_dim}, but the tower gives {width}")


def _vision(tower: _Tower, images: _Preprocessor, decoder_size: int) -> MllamaVision:
    _check_tower(tower, images)
    width, num_layers = tower.hidden_size, tower.num_hidden_layers + tower.num_global_layers
    vision = MllamaVision(tower.image_size, images.max_image_tiles, tower.stored_side**2 + 1)
    vision.pixel_scale, vision.resample = images.pixel_scale, images.resample
    slots = (len(tower.supported_aspect_ratios) + 1) * tower.max_num_tiles
    positions = (slots * (vision.rows_per_tile + 2) + vision.rows_per_tile) * width
    patches = (3 * tower.patch_size**2 + 1) * width  # with the class token
    layers = num_layers * (4 * width * width + (2 * width + 1) * tower.intermediate_size + 5 * width)
    gates = 2 * tower.num_global_layers + 3
    projector = (tower.vision_output_dim + 1) * decoder_size
    vision.num_parameters = patches + positions + layers + 4 * width + gates + projector
    # Every image fills all the tile slots. Attention is fused, but its mask is made in full.
    rows = tower.max_num_tiles * (vision.rows_per_tile + 7)
    row_values = 8 * width + 2 * tower.intermediate_size + 3 * tower.vision_output_dim + decoder_size
    vision.activation_values = rows * (row_values + 3 * rows)
    return vision


def _stored_names(cross_layers: tuple[int, ...]) -> Callable[[str], tuple[str, ...]]:
    text = llama.NAMES.under(_PLACEMENT)
    cross = llama.names_with(_CROSS_MODULES).under(_PLACEMENT)
    cross_prefixes = tuple(f"layers.{layer}." for layer in cross_layers)

    def names(name: str) -> tuple[str, ...]:
        if not name.startswith(cross_prefixes):
            return text(name)
        return tuple(stored.replace("_gate.weight", "_gate") for stored in cross(name))  # gates are bare parameters

    return names


def read(checkpoint: Checkpoint, values: Json) -> Model:
    config = parse(_Config, values, "config.json")
    cross_layers = tuple(sorted(set(config.text_config.cross_attention_layers)))
    decoder = llama.decoder_spec(_TEXT_DEFAULTS | values.get("text_config", {}))
    if not cross_layers or cross_layers[-1] >= decoder.num_layers:
        raise VlmeshError(f"config.json: cross_attention_layers must name some of the {decoder.num_layers} layers")
    images = parse(_Preprocessor, _preprocessor_config(checkpoint), "preprocessor_config.json")
    vision = _vision(config.vision_config, images, decoder.hidden_size)
    rows = vision.max_tiles * vision.rows_per_tile
    decoder = replace(decoder, cross_layers=cross_layers, max_image_rows=rows, extra_embeddings=_EXTRA_EMBEDDINGS)
    return Model(decoder, _stored_names(cross_layers), vision=vision)
