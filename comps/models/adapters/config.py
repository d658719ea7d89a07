"""peft's adapter_config.json: what scales each pair, and which settings make an adapter more than its pairs."""

import json
import math
import re
from typing import TypeVar

from pydantic import BaseModel, PositiveInt

from ...common.errors import VlmeshError
from ..config import Json, parse

CONFIG_FILE = "adapter_config.json"
MERGE_IT = (
    "Merge it into its base model with peft, by "
    "`PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(new)`, "
    "copy the tokenizer's and the processor's files there, and serve the new folder"
)

_RUN_IT = "It cannot be merged either, so only peft runs it"
_REFUSED = {
    "use_dora": ("DoRA", MERGE_IT),
    "lora_bias": ("a bias beside each pair", MERGE_IT),
    "modules_to_save": ("modules that were trained whole", MERGE_IT),
    "trainable_token_indices": ("trained token embeddings", MERGE_IT),
    "layer_replication": ("repeated layers", MERGE_IT),
    "use_qalora": ("QA-LoRA", _RUN_IT),
    "alora_invocation_tokens": ("activated LoRA", _RUN_IT),
    "arrow_config": ("Arrow's routing among adapters", _RUN_IT),
}
_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of init_lora_weights that leave the base's weights as they are."""

_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    *("bias", "init_lora_weights"),  # which are checked by value
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # only the start reads these
    *("megatron_core", "qalora_group_size"),  # set even when their features are off
    "fan_in_fan_out",  # says how the base lies in memory; the pairs are stored alike
    "ensure_weight_tying",  # adds tensors for the embedding, which are refused themselves
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # of early peft, and of ms-swift
    *("unsloth_training_method", "unsloth_load_in_4bit"),  # how the base was loaded for training
}
_Value = TypeVar("_Value", int, float)


class LoraConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """With peft's defaults. A module is meant by its path in the weight file, without peft's `base_model.model.`."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None
    target_parameters: list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    @classmethod
    def read(cls, values: Json) -> "LoraConfig":
        _refuse_more_than_pairs(values)
        return parse(cls, {key: value for key, value in values.items() if value is not None}, CONFIG_FILE)

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, self._key(module), self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, self._key(module), self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would load this module's pair."""
        if self._key(module) != module:
            return True
        if _is_among(module, self.exclude_modules):
            return False
        if self.target_modules is None or self.target_modules == "all-linear":  # peft decides by the model's class
            return True
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return _is_among(module, self.target_modules)
        return _is_among(module, self.target_modules) and self._is_in_chosen_layer(module)

    def _key(self, module: str) -> str:
        """A router is no linear module in memory, so peft adapts it by its parameter's name."""
        return f"{module}.weight" if _is_among(f"{module}.weight", self.target_parameters) else module

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or "[^.]*"
        if layers == []:
            return True
        names = "|".join([lists] if isinstance(lists, str) else lists)
        found = _match(rf"(?:.*?\.)??(?:{names})\.(?P<layer>\d+)\..*", module)
        return found is not None and int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)


def _refuse_more_than_pairs(values: Json) -> None:
    def refusal(key: str, meaning: str, advice: str = MERGE_IT) -> VlmeshError:
        shown = json.dumps(values.get(key))[:80]
        return VlmeshError(f"{CONFIG_FILE} has {key} = {shown} ({meaning}), which is not applied. {advice}")

    if values.get("peft_type") != "LORA":
        raise refusal("peft_type", "no LoRA in peft's format")
    if values.get("bias") not in (None, "none"):
        raise refusal("bias", "trained biases")
    if values.get("init_lora_weights") not in _STARTS:
        raise refusal("init_lora_weights", "a start that changes the base's weights")
    for key, value in values.items():
        if value and key not in _WITHOUT_EFFECT and key not in LoraConfig.model_fields:
            raise refusal(key, *_REFUSED.get(key, ("a setting that may change answers", MERGE_IT)))


def _by_pattern(values: dict[str, _Value], module: str, default: _Value) -> _Value:
    return next((value for pattern, value in values.items() if _match(rf"(.*\.)?({pattern})", module)), default)


def _is_among(module: str, choice: str | list[str]) -> bool:
    """By one regular expression, or by a list of the ends of paths."""
    if isinstance(choice, str):
        return _match(choice, module) is not None
    return f".{module}".endswith(tuple(f".{end}" for end in choice))


def _match(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise VlmeshError(f"{CONFIG_FILE}: {pattern!r} is no regular expression: {error}") from None
