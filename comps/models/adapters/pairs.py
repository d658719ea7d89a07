"""Sorts the tensors of peft's weight file by module. Any that is no part of a pair, or a copy, is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import VlmeshError
from ..files.header import FLOATS, StoredTensor
from .config import CONFIG_FILE, MERGE_IT, LoraConfig

_WRAPPER = "base_model.model."
_HALF = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(\.[^.]+)?\.weight")  # some trainers leave `.default` in
_COPY = re.compile(r"(?P<module>(.+\.)?(embed_tokens|tok_embeddings|wte|lm_head|output))(\.base_layer)?\.weight")
_ROOTS = re.compile(r"^((base_model|model|language_model|text_model)\.)+|(?<=vision_tower\.)vision_model\.")


def module_key(path: str) -> str:
    """The same for a module in a checkpoint, and in memory in any version of transformers."""
    return _ROOTS.sub("", path)


@dataclass(frozen=True)
class Pair:
    """A module's weight gains scale * b a."""

    module: str
    a: StoredTensor
    """[rank, inputs], and then the axes of a convolution's kernel."""

    b: StoredTensor
    """[outputs, rank], and for a convolution axes of length 1."""

    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it was trained on."""
        return self.b.shape[0], *self.a.shape[1:]


class Contents(NamedTuple):
    """Both are by `module_key`."""

    pairs: dict[str, Pair]
    copies: dict[str, StoredTensor]
    """Of the embedding or the head, which peft saves beside a pair on the head even though they were not trained."""


def sort_tensors(tensors: Mapping[str, StoredTensor], config: LoraConfig) -> Contents:
    halves: dict[str, dict[str, StoredTensor]] = {}
    modules, copies = dict[str, str](), dict[str, StoredTensor]()
    for name, tensor in tensors.items():
        path = name.removeprefix(_WRAPPER)
        if not (found := _HALF.fullmatch(path) or _COPY.fullmatch(path)):
            what = "adapts an embedding" if ".lora_embedding_" in name else "is no part of a LoRA pair"
            raise VlmeshError(f"tensor {name} {what}, and is not applied. {MERGE_IT}")
        if tensor.dtype not in FLOATS:
            raise VlmeshError(f"tensor {name} is stored as {tensor.dtype}; only {', '.join(FLOATS)} load")
        key = module_key(found["module"])
        place, slot = (halves.setdefault(key, {}), found["half"]) if found.re is _HALF else (copies, key)
        if slot in place:
            raise VlmeshError(f"tensors {place[slot].name} and {name} are for the same place; save one adapter alone")
        place[slot], modules[key] = tensor, found["module"]
    if not halves:
        raise VlmeshError("its weight file holds no LoRA pair; was it saved from a sharded model without gathering?")
    return Contents({key: _pair(modules[key], both, config) for key, both in halves.items()}, copies)


def _pair(module: str, halves: Mapping[str, StoredTensor], config: LoraConfig) -> Pair:
    if "experts" in module.split("."):
        raise VlmeshError(f"it adapts routed experts ({module}), which is not applied. {MERGE_IT}")
    if missing := {"A", "B"}.difference(halves):
        raise VlmeshError(f"tensor {module}.lora_{missing.pop()}.weight is missing")
    if not config.targets(module):
        raise VlmeshError(f"it has a pair for {module}, which {CONFIG_FILE} does not target; are both of one training?")
    a, b, rank = halves["A"], halves["B"], config.rank(module)
    if len(a.shape) < 2 or a.shape[0] != rank or b.shape[1:] != (rank, *(1 for _ in a.shape[2:])):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise VlmeshError(f"the pair for {module} has shapes {shapes}, but {CONFIG_FILE} gives it the rank {rank}")
    return Pair(module, a, b, config.scale(module))
