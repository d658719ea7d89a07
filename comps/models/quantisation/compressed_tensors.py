"""The settings of compressed-tensors, as rules. What they say of activations and of the KV cache plays no part."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

from ...common.errors import VlmeshError
from ..config import Json, parse
from .refusals import unsupported
from .scheme import WHOLE, Rule, Scheme

_FORMATS = (None, "dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized")
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized")
_FOLDED = ("weight_input", "weight_output")
"""A transform in these places is a part of the stored weights."""


class _Weights(BaseModel):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: bool | str | None = None

    def scheme(self, where: str) -> Scheme:
        if self.num_bits not in (4, 8):
            raise unsupported(f"{self.num_bits}-bit compressed-tensors weights")
        act_order = self.actorder in (True, "group", "dynamic")
        is_float = self.type == "float"
        return Scheme("compressed-tensors", self.num_bits, is_float, self._block(where), self.symmetric, act_order)

    def _block(self, where: str) -> tuple[int, int]:
        size = self.group_size or 0
        strategy = self.strategy or ("group" if size > 0 else "channel" if size else "tensor")
        if strategy in ("tensor", "channel"):
            return WHOLE if strategy == "tensor" else 1, WHOLE
        if strategy == "block" and self.block_structure:
            return self.block_structure
        if strategy != "block" and size > 0:
            return 1, size
        raise VlmeshError(f"{where}: the strategy {strategy} needs a group_size or a block_structure")


class _Group(BaseModel):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(BaseModel):
    format: str = "dense"


class _Application(BaseModel):
    location: str


class _Transform(BaseModel):
    apply: list[_Application] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Settings(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


def compressed_tensors_rules(values: Json, where: str) -> list[Rule]:
    settings = parse(_Settings, values, where)
    _refuse_other_arithmetic(settings)
    groups = [(g.targets, g.weights.scheme(where)) for g in (settings.config_groups or {}).values() if g.weights]
    # The library's order: names, then patterns, then classes.
    return [
        Rule.named(settings.ignore or [], None),
        *_by_pattern(settings.ignore or [], None),
        *(Rule.named(targets, scheme) for targets, scheme in groups),
        *(rule for targets, scheme in groups for rule in _by_pattern(targets, scheme)),
        *(Rule.of("", scheme) for targets, scheme in groups if "Linear" in targets),
    ]


def _by_pattern(targets: list[str], scheme: Scheme | None) -> list[Rule]:
    return [Rule.of(target.removeprefix("re:"), scheme) for target in targets if target.startswith("re:")]


def _refuse_other_arithmetic(settings: _Settings) -> None:
    for name in (settings.format, *(group.format for group in (settings.config_groups or {}).values())):
        if name not in _FORMATS + _PACKED_FORMATS:
            raise unsupported(f"compressed-tensors weights in the format {name}")
    if settings.sparsity_config and settings.sparsity_config.format != "dense":
        raise unsupported(f"weights whose sparsity_config has the format {settings.sparsity_config.format}")
    for name, transform in (settings.transform_config or _Transforms()).config_groups.items():
        if any(application.location not in _FOLDED for application in transform.apply):
            raise unsupported(f"weights whose transform_config rotates activations as the model runs ({name})")
