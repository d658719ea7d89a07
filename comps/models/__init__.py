"""Model families: each turns a checkpoint's configuration into a decoder spec, weight names and tiling."""

import dataclasses

from ..common.errors import VlmeshError
from . import codeshell, idefics3, internvl, internvl_hf, mllama
from .checkpoint import Checkpoint
from .config import Json
from .decoders import DECODERS, read_text_model
from .family import Model
from .generation_config import sampling_defaults, stop_token_ids
from .plugins import Family, find_plugin, plugin_types
from .spec import DecoderSpec
from .tokenizer_files import check_tokenizer_files

__all__ = ["FAMILIES", "check_tokenizer_files", "open_model", "read_model"]

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(DECODERS, read_text_model),
    "codeshell": codeshell.read,
    "idefics3": idefics3.read,
    "internvl": internvl_hf.read,
    "internvl_chat": internvl.read,
    "kclgpt": codeshell.read,  # what the base model's config calls it
    "mllama": mllama.read,
}
_DECODER_KEYS = ("text_config", "llm_config")


def read_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.json("config.json")
    family = _find_family(config)
    if not checkpoint.is_ir:  # there the graph says how weights are stored, whatever they were exported from
        _refuse_quantised(config)
    model = family(checkpoint, config)
    _check_heads(model.decoder)
    if checkpoint.is_ir and model.vision:
        raise VlmeshError("the IR of a vision model is not supported; serve its original checkpoint")
    return dataclasses.replace(
        model,
        stop_token_ids=model.stop_token_ids + stop_token_ids(checkpoint, _sections(config)),
        sampling_defaults=model.sampling_defaults | sampling_defaults(checkpoint),
        stored_int8=checkpoint.is_ir and any(tensor.scales for tensor in checkpoint.ir_tensors.values()),
    )


def open_model(name: str, revision: str | None = None) -> tuple[Checkpoint, Model]:
    checkpoint = Checkpoint.open(name, revision)
    return checkpoint, read_model(checkpoint)


def _find_family(config: Json) -> Family:
    model_type = str(config.get("model_type"))
    if family := FAMILIES.get(model_type) or find_plugin(model_type):
        return family
    architectures = config.get("architectures")
    start = f"architecture {architectures[0]}: " if architectures and isinstance(architectures, list) else ""
    raise VlmeshError(
        f"{start}model type {model_type!r} is not supported; these are: "
        f"{', '.join(sorted(FAMILIES.keys() | plugin_types()))}. To add one, see docs/adding-a-model.md"
    )


def _check_heads(spec: DecoderSpec) -> None:
    if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
        raise VlmeshError(f"config.json: {spec.num_kv_heads} KV heads do not divide {spec.num_heads} heads")
    if spec.head_dim < 2 or spec.head_dim % 2:
        raise VlmeshError(f"config.json: rope needs heads of an even width, and these have {spec.head_dim}")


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
