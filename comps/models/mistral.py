"""The Mistral family: Llama without biases, in its first release with a sliding window."""

from dataclasses import replace

from pydantic import BaseModel, PositiveInt

from . import llama
from .config import Json, parse
from .family import Model
from .names import Placement

_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


class _Window(BaseModel):
    sliding_window: PositiveInt | None = 4096


def decoder(config: Json, placement: Placement) -> Model:
    spec = replace(llama.decoder_spec(_DEFAULTS | config), qkv_bias=False, out_bias=False, mlp_bias=False)
    if window := parse(_Window, config, "config.json").sliding_window:
        # Within the window, sliding attention is full attention.
        spec = replace(spec, max_positions=min(spec.max_positions, window))
    return Model(spec, llama.NAMES.under(placement))
