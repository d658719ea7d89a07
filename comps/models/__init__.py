"""Model families: each turns a checkpoint's configuration into a decoder spec, weight names and tiling."""

import contextlib
import dataclasses

from ..common.errors import VlmeshError
from ..common.settings import Float
from .adapters.base import blaming_base
from .checkpoint import Checkpoint
from .config import Json, NoOpValues, refuse_unsupported, sections_of
from .families import codeshell, idefics3, mllama
from .families.decoders import DECODERS, is_own_class, read_text_model
from .families.gemma import gemma3, gemma4
from .families.internvl import hf, original
from .families.nearest import nearest
from .families.qwen import vl
from .family import Model
from .files.header import tensor_names
from .generation_config import with_generation_config
from .names import EACH_EXPERT
from .plugins import Family, find_plugin, plugin_types
from .quantisation.modules import any_quantised, stored_schemes
from .quantisation.scheme import Quantisation
from .quantisation.settings import read_quantisation
from .sentence_modules import with_sentence_modules
from .spec import EMBEDDING
from .validation import check_model

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(DECODERS, read_text_model),
    **dict.fromkeys(vl.KINDS, vl.read),
    "codeshell": codeshell.read,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
    "idefics3": idefics3.read,
    "internvl": hf.read,
    "internvl_chat": original.read,
    "kclgpt": codeshell.read,  # what the base model's config calls it
    "mllama": mllama.read,
    "smolvlm": idefics3.read,
}
_NARROW: dict[str, Float] = {"bf16": "bfloat16", "bfloat16": "bfloat16", "f16": "float16", "float16": "float16"}
_UNSUPPORTED: NoOpValues = {"is_causal": (True,), "use_bidirectional_attention": (False,), "per_layer_config": ({}, [])}


def read_model(checkpoint: Checkpoint) -> Model:
    if not (adapter := checkpoint.adapter):
        return _read_model(checkpoint)
    is_beside = adapter.location.folder == checkpoint.folder
    with contextlib.nullcontext() if is_beside else blaming_base(adapter, checkpoint.base.name):
        model = _read_model(checkpoint)
    adapter.place(checkpoint, model)
    if model.vision:
        model.vision.is_adapted = bool(adapter.trained_pairs(model.vision.tensor_prefixes))
    return model


def _read_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.json("config.json")
    family = _find_family(config)
    sections = sections_of(config)
    # In an IR the graph says how weights are stored, whatever they were exported from.
    quantisation = None if checkpoint.is_ir else read_quantisation(checkpoint.folder)
    for section in sections:
        if not str(config.get("model_type")).startswith("gemma4"):  # which reads these keys itself
            refuse_unsupported(section, _UNSUPPORTED, "config.json")
    _refuse_other_code(config)
    model = family(checkpoint, config)
    try:
        check_model(model)
    except ValueError as error:
        raise VlmeshError(f"config.json: {error}") from None
    if model.vision:
        if checkpoint.is_ir:
            raise VlmeshError("the IR of a vision model is not supported; serve its original checkpoint")
        model.vision.published_dtype = str(_declared_dtype(sections) or "float32")
    if quantisation:
        model = _with_quantisation(model, checkpoint, quantisation)
    return dataclasses.replace(
        with_sentence_modules(with_generation_config(model, checkpoint, sections), checkpoint),
        stored_int8=checkpoint.is_ir and any(tensor.scales for tensor in checkpoint.ir_tensors.values()),
        stored_dtype=_stored_dtype(checkpoint, model, sections),
    )


def open_model(name: str, revision: str | None = None) -> tuple[Checkpoint, Model]:
    checkpoint = Checkpoint.open(name, revision)
    return checkpoint, read_model(checkpoint)


def _with_quantisation(model: Model, checkpoint: Checkpoint, quantisation: Quantisation) -> Model:
    def names_of(name: str) -> list[str]:
        return [stored.replace(EACH_EXPERT, "0") for stored in model.stored_names(name)]

    stored = checkpoint.weight_index or tensor_names(checkpoint.folder / checkpoint.weights_file)
    if model.vision and stored:
        model.vision.is_quantised = any_quantised(stored, model.vision.tensor_prefixes)
    schemes = stored_schemes(quantisation, model.decoder, names_of, stored)
    return dataclasses.replace(model, quant_method=quantisation.method, schemes=schemes)


def _stored_dtype(checkpoint: Checkpoint, model: Model, sections: list[Json]) -> Float:
    """That of one matrix if its file is here, else what config.json declares. Only memory is planned by it."""
    matrix = next(name for name, shape in model.decoder.layers[0].shapes().items() if len(shape) == 2)
    found = map(checkpoint.stored_type, model.stored_names(EMBEDDING if model.schemes else f"layers.0.{matrix}"))
    return _NARROW.get(str(next(filter(None, found), _declared_dtype(sections))).lower(), "float32")


def _declared_dtype(sections: list[Json]) -> object:
    return next(filter(None, (section.get("dtype") or section.get("torch_dtype") for section in sections)), None)


def _find_family(config: Json) -> Family:
    model_type = str(config.get("model_type"))
    if family := FAMILIES.get(model_type) or find_plugin(model_type):
        return family
    architectures = config.get("architectures")
    start = f"architecture {architectures[0]}: " if architectures and isinstance(architectures, list) else ""
    raise VlmeshError(
        f"{start}model type {model_type!r} is not supported. {nearest(config)}. "
        f"All model types: {', '.join(sorted(FAMILIES.keys() | plugin_types()))}. "
        "To add one, see docs/adding-a-model.md"
    )


def _refuse_other_code(config: Json) -> None:
    """A decoder of ours under a class of the checkpoint's own, as for two-way attention, is another model."""
    kind, classes = config["model_type"], config.get("auto_map")
    if kind in DECODERS and isinstance(classes, dict):
        name = str(classes.get("AutoModelForCausalLM") or classes.get("AutoModel") or f"{kind}Model")
        if not is_own_class(kind, name.rpartition(".")[2]):
            raise VlmeshError(
                f"config.json: auto_map runs {name} in the place of {kind}, and a checkpoint's code is never run. "
                "To port it, see docs/adding-a-model.md"
            )
