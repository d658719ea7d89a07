"""The parts of configurations that vision families share."""

from typing import Annotated, Literal, cast

from pydantic import BaseModel, BeforeValidator, PositiveFloat, PositiveInt

from ...common.errors import VlmeshError
from ..layer_spec import Activation, Attention, Dense
from ..tower_spec import CHANNELS, PixelScale

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

Resample = Literal[0, 1, 2, 3, 4, 5]
"""One of Pillow's filters."""

_ONE_FOR_ALL = BeforeValidator(lambda value: (value,) * CHANNELS if isinstance(value, int | float) else value)
Means = Annotated[tuple[float, float, float], _ONE_FOR_ALL]
Deviations = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _ONE_FOR_ALL]

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


def plain_mlp(size: int, activation: str) -> Dense:
    """An activation that we have no name for keeps that of transformers, from which the tower then takes it."""
    return Dense(size, cast(Activation, _ACTIVATIONS.get(activation, activation)), gated=False, bias=True)


class PixelConfig(BaseModel):
    """How preprocessor_config.json normalises levels."""

    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255

    @property
    def pixel_scale(self) -> PixelScale:
        top = 255 * (self.rescale_factor if self.do_rescale else 1)
        given = PixelScale(self.image_mean, self.image_std) if self.do_normalize else PixelScale()
        return PixelScale(tuple(value / top for value in given.mean), tuple(value / top for value in given.std))


class VitConfig(BaseModel):
    """The `vision_config` of config.json, by transformers' names. Each family adds its defaults."""

    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: PositiveInt
    image_size: PositiveInt
    """The side of the image that the stored positions are for."""

    @property
    def stored_side(self) -> int:
        return self.image_size // self.patch_size

    def attention(self, qkv_bias: bool) -> Attention:
        heads = self.num_attention_heads
        if self.hidden_size % heads:
            raise VlmeshError(f"config.json: {heads} heads do not divide the tower's hidden_size")
        return Attention(heads, heads, self.hidden_size // heads, "tile", qkv_bias=qkv_bias, out_bias=True)
