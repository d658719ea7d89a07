"""Finds the tensors of a model that an adapter's pairs and copies are for."""

from collections.abc import Mapping
from typing import NamedTuple

from ...common.errors import VlmeshError
from ..family import Model
from ..files.header import StoredTensor
from ..layer_spec import Shape
from ..spec import EMBEDDING, HEAD, LAYER_EMBEDDING
from .config import MERGE_IT
from .pairs import Contents, Pair, module_key


class Placement(NamedTuple):
    decoder: dict[str, Pair]
    """By our names. Tensors that a checkpoint fuses share a pair."""

    copies: dict[str, StoredTensor]
    """By our names."""


def place(contents: Contents, model: Model, bases: str) -> Placement:
    """`bases` ends the message for a pair that does not fit. Those on a tower are left to the encoder."""
    modules, placement = _linear_modules(model), Placement({}, {})
    others = tuple(map(module_key, model.unused_prefixes + (model.vision.tensor_prefixes if model.vision else ())))
    for key, pair in contents.pairs.items():
        if members := modules.get(key):
            check_shape(pair, _fused_shape(members), bases)
            placement.decoder.update(dict.fromkeys(members, pair))
        elif not f"{key}.".startswith(others):
            if len(pair.shape) > 2:
                raise VlmeshError(f"it adapts a convolution ({pair.module}), which is not applied. {MERGE_IT}")
            raise VlmeshError(f"it adapts {pair.module}, and the model has no such linear module; {bases}")
    tables = modules | {_embedding_key(model): {EMBEDDING: (model.decoder.num_embeddings, model.decoder.hidden_size)}}
    for key, copy in contents.copies.items():
        name, shape = next(iter(tables.get(key, {"": ()}).items()))
        if name not in (EMBEDDING, HEAD) or copy.shape != shape:
            raise changed_copy(copy)
        placement.copies[name] = copy
    return placement


def check_shape(pair: Pair, due: Shape, bases: str) -> None:
    if pair.shape != due:
        shapes = f"a weight of shape {list(pair.shape)}, and the model's is {list(due)}"
        raise VlmeshError(f"the pair for {pair.module} fits {shapes}; {bases}")


def changed_copy(copy: StoredTensor) -> VlmeshError:
    return VlmeshError(f"tensor {copy.name} differs from the base's, and whole tensors are not replaced. {MERGE_IT}")


def _linear_modules(model: Model) -> dict[str, dict[str, Shape]]:
    """By `module_key`, our tensors that each holds."""
    modules: dict[str, dict[str, Shape]] = {}
    for name, shape in model.decoder.tensors(range(model.decoder.num_layers)):
        if len(shape) == 2 and name not in (EMBEDDING, LAYER_EMBEDDING):
            for stored in model.stored_names(name):
                modules.setdefault(module_key(stored.removesuffix(".weight")), {})[name] = shape
    modules.pop(_embedding_key(model), None)  # a tied head may be stored under it
    return modules


def _embedding_key(model: Model) -> str:
    return module_key(model.stored_names(EMBEDDING)[0].removesuffix(".weight"))


def _fused_shape(members: Mapping[str, Shape]) -> Shape:
    return sum(shape[0] for shape in members.values()), next(iter(members.values()))[1]
