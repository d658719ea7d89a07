"""Model families: each turns a checkpoint's configuration into a decoder spec, weight names and tiling."""

import dataclasses
from collections.abc import Callable

from pydantic import BaseModel, NonNegativeInt

from ..common.errors import VlmeshError
from . import idefics3, llama
from .checkpoint import Checkpoint
from .config import Json, parse
from .family import Model

FAMILIES: dict[str, Callable[[Checkpoint, Json], Model]] = {"idefics3": idefics3.read, "llama": llama.read}


class _Stops(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


def read_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.json("config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise VlmeshError(f"model type {model_type!r} is not supported; these are: {', '.join(sorted(FAMILIES))}")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "pre-quantised") if isinstance(quantization, dict) else quantization
        raise VlmeshError(f"{method} checkpoints are not supported; use the original weights with --quantization int8")
    model = FAMILIES[model_type](checkpoint, config)
    return dataclasses.replace(model, stop_token_ids=model.stop_token_ids + _configured_stops(checkpoint, config))


def open_model(name: str, revision: str | None = None) -> tuple[Checkpoint, Model]:
    checkpoint = Checkpoint.open(name, revision)
    return checkpoint, read_model(checkpoint)


def _configured_stops(checkpoint: Checkpoint, config: Json) -> tuple[int, ...]:
    sources = [
        ("generation_config.json", checkpoint.optional_json("generation_config.json")),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    ]
    for where, values in sources:
        if (stops := parse(_Stops, values, where).eos_token_id) is not None:
            return tuple(stops) if isinstance(stops, list) else (stops,)
    return ()
