"""What the files of sentence-transformers say about a checkpoint's embeddings."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from ..common.errors import VlmeshError, one_line
from .checkpoint import Checkpoint
from .config import Json, parse, read_json, refuse_unsupported
from .family import Model

_MODULES_FILE, _SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILE, _POOLING_FILE = "sentence_bert_config.json", "1_Pooling/config.json"
_ORDER = ("Transformer", "Pooling", "Normalize")
_MODES: dict[str, Literal["last", "mean"]] = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}


class _Module(BaseModel):
    type: str
    path: str = Field("", pattern=r"^[\w-]*$")


class _Prompts(BaseModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def with_sentence_modules(model: Model, checkpoint: Checkpoint) -> Model:
    if not checkpoint.path(_MODULES_FILE).exists():
        pooling = checkpoint.optional_json(_POOLING_FILE)
        return replace(model, pooling=_pooling(pooling, _POOLING_FILE)) if pooling else model
    modules = _modules(checkpoint)
    _check_inputs(checkpoint)
    if len(modules) < 2:
        return model
    name = f"{modules[1].path or '.'}/config.json"
    pooling = read_json(checkpoint.fetch(name))
    return replace(model, pooling=_pooling(pooling, name), normalises=len(modules) == len(_ORDER))


def _modules(checkpoint: Checkpoint) -> list[_Module]:
    try:
        modules = TypeAdapter(list[_Module]).validate_json(checkpoint.path(_MODULES_FILE).read_text("utf-8-sig"))
    except (OSError, UnicodeError, ValidationError) as error:
        raise VlmeshError(f"cannot read {_MODULES_FILE}: {one_line(error)}") from None
    for index, module in enumerate(modules):
        kind = module.type.rpartition(".")[2]
        if not module.type.startswith("sentence_transformers.") or (kind,) != _ORDER[index : index + 1]:
            raise VlmeshError(
                f"{_MODULES_FILE}: the module {module.type} is not supported; these are, in order: {', '.join(_ORDER)}"
            )
    return modules


def _check_inputs(checkpoint: Checkpoint) -> None:
    refuse_unsupported(checkpoint.optional_json(_TRANSFORMER_FILE), {"do_lower_case": (False,)}, _TRANSFORMER_FILE)
    settings = checkpoint.optional_json(_SETTINGS_FILE)
    refuse_unsupported(settings, {"truncate_dim": ()}, _SETTINGS_FILE)
    given = parse(_Prompts, settings, _SETTINGS_FILE)
    if given.default_prompt_name and (given.prompts or {}).get(given.default_prompt_name):
        advice = "serve a copy that lacks the key, and put the prompt before each input"
        refuse_unsupported(settings, {"default_prompt_name": ()}, _SETTINGS_FILE, advice)


def _pooling(values: Json, where: str) -> Literal["last", "mean"]:
    """The mode is named by `pooling_mode`, or by a switch for each. Several are joined end to end."""
    switched = [
        key.removeprefix("pooling_mode_") for key, on in values.items() if key.startswith("pooling_mode_") and on
    ]
    modes = values.get("pooling_mode") or switched or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise VlmeshError(f"{where}: pooling_mode {mode} is not supported; these are: mean, lasttoken")
    return _MODES[mode]
