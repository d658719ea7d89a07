"""Finds a checkpoint's quantisation settings, and the method that they are for."""

from pathlib import Path

from ...common.errors import VlmeshError
from ..config import Json, read_json, sections_of
from .auto_round import auto_round_rules
from .compressed_tensors import compressed_tensors_rules
from .methods import awq_rules, fp8_rules, gptq_rules, modelopt_rules
from .refusals import unsupported
from .scheme import Quantisation

_METHODS = {
    "awq": awq_rules,
    "gptq": gptq_rules,
    "auto-round": auto_round_rules,
    "compressed-tensors": compressed_tensors_rules,
    "fp8": fp8_rules,
    "fbgemm_fp8": fp8_rules,
    "modelopt": modelopt_rules,
}
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""Where older checkpoints have the settings, and the method that each implies."""


def read_quantisation(folder: Path) -> Quantisation | None:
    for section in sections_of(read_json(folder / "config.json")):
        if isinstance(mlx := section.get("quantization"), dict) and "bits" in mlx and "quant_method" not in mlx:
            raise unsupported("MLX weights")
        for key in ("quantization_config", "compression_config"):
            if settings := section.get(key):
                if not isinstance(settings, dict):
                    raise VlmeshError(f"config.json: {key} is no JSON object")
                return _read(settings, _implied_method(settings), "config.json", f"config.json: {key}")
    for file, method in _OWN_FILES.items():
        if (folder / file).exists():
            return _read(read_json(folder / file), method, file, file)
    return None


def _implied_method(settings: Json) -> str:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else ""


def _read(settings: Json, implied_method: str, file: str, where: str) -> Quantisation:
    method = str(settings.get("quant_method") or implied_method).lower()
    if method not in _METHODS:
        raise unsupported(f"{method} weights" if method else "quantised weights without a quant_method")
    given = {key: value for key, value in settings.items() if value is not None or key == "quant_algo"}
    return Quantisation(method, file, tuple(_METHODS[method](given, where)))
