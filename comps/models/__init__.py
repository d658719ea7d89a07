"""Model families: each turns a checkpoint's configuration into a decoder spec, weight names and tiling."""

import dataclasses
from collections.abc import Callable

from pydantic import BaseModel, NonNegativeInt

from ..common.errors import VlmeshError
from . import idefics3, internvl, internvl_hf
from .checkpoint import Checkpoint
from .config import Json, parse
from .decoders import DECODERS, read_text_model
from .family import Model
from .tokenizer_files import check_tokenizer_files

__all__ = ["FAMILIES", "check_tokenizer_files", "open_model", "read_model"]

FAMILIES: dict[str, Callable[[Checkpoint, Json], Model]] = {
    **dict.fromkeys(DECODERS, read_text_model),
    "idefics3": idefics3.read,
    "internvl": internvl_hf.read,
    "internvl_chat": internvl.read,
}
_DECODER_KEYS = ("text_config", "llm_config")


class _Stops(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


def read_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.json("config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise VlmeshError(f"model type {model_type!r} is not supported; these are: {', '.join(sorted(FAMILIES))}")
    _refuse_quantised(config)
    model = FAMILIES[model_type](checkpoint, config)
    return dataclasses.replace(model, stop_token_ids=model.stop_token_ids + _configured_stops(checkpoint, config))


def open_model(name: str, revision: str | None = None) -> tuple[Checkpoint, Model]:
    checkpoint = Checkpoint.open(name, revision)
    return checkpoint, read_model(checkpoint)


def _sections(config: Json) -> list[Json]:
    return [config, *(config[key] for key in _DECODER_KEYS if isinstance(config.get(key), dict))]


def _refuse_quantised(config: Json) -> None:
    for section in _sections(config):
        if settings := section.get("quantization_config"):
            method = settings.get("quant_method", "pre-quantised") if isinstance(settings, dict) else settings
            name = f"{method.upper()} (quant_method {method})" if method in ("awq", "gptq") else method
            raise VlmeshError(
                f"{name} checkpoints are not supported; use the original weights with --quantization int8"
            )


def _configured_stops(checkpoint: Checkpoint, config: Json) -> tuple[int, ...]:
    sources = [
        ("generation_config.json", checkpoint.optional_json("generation_config.json")),
        *(("config.json", section) for section in _sections(config)),
    ]
    for where, values in sources:
        if (stops := parse(_Stops, values, where).eos_token_id) is not None:
            return tuple(stops) if isinstance(stops, list) else (stops,)
    return ()
