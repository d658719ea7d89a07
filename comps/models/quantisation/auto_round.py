"""The settings of AutoRound, as rules. Its tensors are those of GPTQ or AWQ."""

from pydantic import AliasChoices, BaseModel, Field

from ..config import Json, parse
from .refusals import unsupported
from .scheme import IN_LAYERS, WHOLE, Layout, Rule, Scheme, rules_by_name

_LAYOUTS: dict[str, Layout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
_IN_PATTERNS = frozenset("*+?^$()[]{}|\\")


class _Weights(BaseModel):
    bits: int
    group_size: int = Field(128, ge=-1)
    sym: bool = True
    data_type: str = "int"
    packing_format: str = Field("auto_round:auto_gptq", validation_alias=AliasChoices("packing_format", "backend"))

    def scheme(self) -> Scheme | None:
        if self.bits >= 16:
            return None
        layout = _LAYOUTS.get(self.packing_format)
        if not layout or self.data_type != "int" or self.bits not in ((4,) if layout == "awq" else (4, 8)):
            raise unsupported(f"AutoRound's {self.bits}-bit {self.data_type} weights in {self.packing_format}")
        return Scheme(layout, self.bits, block=(1, max(self.group_size, WHOLE)), symmetric=self.sym and layout != "awq")


class _Exceptions(BaseModel):
    extra_config: dict[str, Json] = {}
    """By a module's name, or by a pattern for a part of it."""


def auto_round_rules(settings: Json, where: str) -> list[Rule]:
    usual, named, patterns = parse(_Weights, settings, where), {}, []
    for key, changes in parse(_Exceptions, settings, where).extra_config.items():
        given = {name: value for name, value in changes.items() if value is not None}
        scheme = parse(_Weights, usual.model_dump() | given, f"{where}: extra_config").scheme()
        if _IN_PATTERNS.isdisjoint(key):
            named[key] = scheme
        else:
            patterns.append(Rule.of(f".*?(?:{key})", scheme))
    return [*rules_by_name(named), *patterns, Rule.of(IN_LAYERS, usual.scheme())]
