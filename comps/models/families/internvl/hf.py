"""InternVL in transformers' format: the checkpoints whose names end in -hf."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from ...checkpoint import Checkpoint
from ...config import Json, parse
from ...family import Model
from ...names import Placement
from ..decoders import read_decoder
from ..vit import CLIP_MEAN, CLIP_STD, Deviations, Means, PixelConfig
from .vision import CONTEXT_TOKEN, IMAGENET_MEAN, IMAGENET_STD, InternVitConfig, InternVLVision, Tiling

TOWER_PREFIX, PROJECTOR_PREFIX = "vision_tower.", "multi_modal_projector."
ROOTS = ("", "model.")
"""transformers has saved these models both ways."""


def _side(value: object) -> object:
    """A square's size is written as a number, a pair, or a height and a width."""
    sides = [value.get("height"), value.get("width")] if isinstance(value, dict) else value
    if not isinstance(sides, list):
        return value
    if len(sides) != 2 or sides[0] != sides[1]:
        raise ValueError("only squares are supported")
    return sides[0]


_Side = Annotated[PositiveInt, BeforeValidator(_side)]


class _Tower(InternVitConfig):
    num_hidden_layers: PositiveInt = 24
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_attention_heads: PositiveInt = 16
    patch_size: _Side = 14
    image_size: _Side = 448
    use_mean_pooling: bool = True
    use_absolute_position_embeddings: Literal[True] = True


class _Config(BaseModel):
    text_config: Json
    vision_config: _Tower = _Tower()
    downsample_ratio: float = Field(0.5, gt=0, le=1)
    projector_hidden_act: str = "gelu"
    vision_feature_layer: int = -1
    vision_feature_select_strategy: Literal["default"] = "default"
    tie_word_embeddings: bool = False


class _Preprocessor(PixelConfig):
    size: _Side | None = None
    min_patches: PositiveInt = 1
    max_patches: PositiveInt = 12
    image_mean: Means = CLIP_MEAN
    image_std: Deviations = CLIP_STD
    do_resize: Literal[True] = True
    resample: Literal[3] = 3  # bicubic

    def tiling(self, default_size: int) -> Tiling:
        scale = self.pixel_scale
        return Tiling(self.size or default_size, self.min_patches, self.max_patches, mean=scale.mean, std=scale.std)


def read(checkpoint: Checkpoint, values: Json) -> Model:
    config = parse(_Config, values, "config.json")
    text = config.text_config
    tied = config.tie_word_embeddings or bool(text.get("tie_word_embeddings"))
    placement = Placement(("language_model.model.", "model.language_model."), ("language_model.", ""), tied)
    model = read_decoder(str(text.get("model_type", "qwen2")), text, placement)
    stored = checkpoint.image_processor_config() or {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
    vision = InternVLVision(
        CONTEXT_TOKEN,
        tuple(root + prefix for root in ROOTS for prefix in (TOWER_PREFIX, PROJECTOR_PREFIX)),
        parse(_Preprocessor, stored, "preprocessor_config.json").tiling(config.vision_config.image_size),
        config.vision_config,
        config.vision_feature_layer,
        config.downsample_ratio,
        model.decoder.hidden_size,
        projector_activation=config.projector_hidden_act,
        final_norm=not config.vision_config.use_mean_pooling and config.vision_feature_layer == -1,
    )
    return replace(model, vision=vision)
