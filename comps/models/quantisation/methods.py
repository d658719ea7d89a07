"""The settings of AWQ, GPTQ, FP8 and ModelOpt, as rules."""

import fnmatch
import re
from collections.abc import Iterable

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from ..config import Json, parse
from .refusals import unsupported
from .scheme import IN_LAYERS, WHOLE, Rule, Scheme, rules_by_name

_ROUTERS = r".*\.(gate|router|router\.proj|shared_expert_gate)$"


class _Awq(BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = Field("gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def awq_rules(settings: Json, where: str) -> list[Rule]:
    awq = parse(_Awq, settings, where)
    if (layout := "llm-awq" if awq.backend == "llm-awq" else awq.version.lower()) != "gemm":
        raise unsupported(f"AWQ weights in the {layout} layout, unlike those in gemm,")
    if awq.bits != 4:
        raise unsupported(f"{awq.bits}-bit AWQ weights")
    scheme = Scheme("awq", 4, block=(1, max(awq.group_size, WHOLE)), symmetric=False)
    return [Rule.of(".*" + _any_of(awq.modules_to_not_convert or ()), None), Rule.of(IN_LAYERS, scheme)]


class _Gptq(BaseModel):
    bits: int
    group_size: int = Field(-1, ge=-1)
    sym: bool = False
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    lm_head: bool = False
    dynamic: dict[str, Json | bool | None] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None

    def scheme(self) -> Scheme:
        if (layout := "marlin" if self.is_marlin_format else self.checkpoint_format.lower()) not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ weights in the {layout} layout, unlike those in gptq and gptq_v2,")
        if self.bits not in (4, 8):
            raise unsupported(f"{self.bits}-bit GPTQ weights")
        return Scheme(
            "gptq" if layout == "gptq" else "gptq_v2",
            self.bits,
            block=(1, max(self.group_size, WHOLE)),
            symmetric=self.sym,
            act_order=self.desc_act and not self.static_groups and self.group_size > 0,
        )


def gptq_rules(settings: Json, where: str) -> list[Rule]:
    gptq = parse(_Gptq, settings, where)
    rules = [] if gptq.lm_head else [Rule.of(f"(?!{IN_LAYERS})", None)]
    for pattern, changes in (gptq.dynamic or {}).items():
        if pattern.startswith("-:") or changes is False:
            rules.append(Rule.of(pattern.removeprefix("-:"), None))
        else:
            changed = parse(_Gptq, settings | (changes if isinstance(changes, dict) else {}), f"{where}: dynamic")
            rules.append(Rule.of(pattern.removeprefix("+:"), changed.scheme()))
    if steps := gptq.modules_in_block_to_quantize:
        listed = _any_of(name for step in steps for name in ([step] if isinstance(step, str) else step))
        rules.append(Rule.of(f"(?={IN_LAYERS})(?!.*{listed}$)", None))
    return [*rules, Rule.of(_ROUTERS, None), Rule.of("", gptq.scheme())]


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def fp8_rules(settings: Json, where: str) -> list[Rule]:
    """Without blocks, nothing but its tensors says whether a module has one scale or one for each row."""
    fp8 = parse(_Fp8, settings, where)
    ignored = _any_of((fp8.modules_to_not_convert or []) + (fp8.ignored_layers or []))
    blocks = [fp8.weight_block_size] if fp8.weight_block_size else [(WHOLE, WHOLE), (1, WHOLE)]
    if settings.get("quant_method") == "fbgemm_fp8":
        blocks.reverse()
    schemes = [Rule.of(IN_LAYERS, Scheme("fp8", 8, is_float=True, block=block)) for block in blocks]
    return [Rule.of(rf"(.*\.)?{ignored}(\.|$)", None), Rule.of(_ROUTERS, None), *schemes]


class _Algorithm(BaseModel):
    quant_algo: str | None
    group_size: PositiveInt | None = None

    def scheme(self) -> Scheme | None:
        if self.quant_algo is None:  # only the KV cache was calibrated
            return None
        known = {"FP8": (8, (WHOLE, WHOLE)), "FP8_PER_CHANNEL_PER_TOKEN": (8, (1, WHOLE))}
        known["NVFP4"] = known["W4A16_NVFP4"] = (4, (1, self.group_size or 16))
        if self.quant_algo not in known:
            raise unsupported(f"ModelOpt's {self.quant_algo} weights")
        bits, block = known[self.quant_algo]
        return Scheme("modelopt", bits, is_float=True, block=block)


class _ModelOpt(_Algorithm):
    ignore: list[str] | None = Field(None, validation_alias=AliasChoices("ignore", "exclude_modules"))
    quantized_layers: dict[str, _Algorithm] = {}


def modelopt_rules(settings: Json, where: str) -> list[Rule]:
    modelopt = parse(_ModelOpt, settings.get("quantization", settings), where)
    ignored = [Rule.of(fnmatch.translate(pattern), None) for pattern in modelopt.ignore or ()]
    if modelopt.quant_algo != "MIXED_PRECISION" or not modelopt.quantized_layers:
        return [*ignored, Rule.of(IN_LAYERS, modelopt.scheme())]
    return [*ignored, *rules_by_name({name: own.scheme() for name, own in modelopt.quantized_layers.items()})]


def _any_of(names: Iterable[str]) -> str:
    """A pattern for these very strings."""
    return f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"
