"""Model families: each turns a checkpoint's configuration into a decoder spec, weight names and tiling."""

import dataclasses
from collections.abc import Callable

from ..common.errors import VlmeshError
from . import idefics3, internvl, internvl_hf, mllama
from .checkpoint import Checkpoint
from .config import Json
from .decoders import DECODERS, read_text_model
from .family import Model
from .generation_config import sampling_defaults, stop_token_ids
from .tokenizer_files import check_tokenizer_files

__all__ = ["FAMILIES", "check_tokenizer_files", "open_model", "read_model"]

FAMILIES: dict[str, Callable[[Checkpoint, Json], Model]] = {
    **dict.fromkeys(DECODERS, read_text_model),
    "idefics3": idefics3.read,
    "internvl": internvl_hf.read,
    "internvl_chat": internvl.read,
    "mllama": mllama.read,
}
_DECODER_KEYS = ("text_config", "llm_config")


def read_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.json("config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise VlmeshError(f"model type {model_type!r} is not supported; these are: {', '.join(sorted(FAMILIES))}")
    _refuse_quantised(config)
    model = FAMILIES[model_type](checkpoint, config)
    return dataclasses.replace(
        model,
        stop_token_ids=model.stop_token_ids + stop_token_ids(checkpoint, _sections(config)),
        sampling_defaults=model.sampling_defaults | sampling_defaults(checkpoint),
    )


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
