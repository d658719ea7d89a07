"""What the tensors of a quantised module are called, in any format."""

from collections.abc import Container

_CODES = (".qweight", ".weight_packed")
_BESIDE_CODES = (
    *(".scales", ".qzeros", ".g_idx"),
    *(".weight_scale", ".weight_scale_inv", ".weight_zero_point", ".weight_g_idx", ".weight_shape"),
    *(".weight_global_scale", ".weight_scale_2"),
)
STACK_SCALES = "_scale_inv"
"""Stacked experts are no module, so this ends the name of the stack itself."""

FOR_ACTIVATIONS = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".input_global_scale", ".input_scale_ub", ".kv_scale", ".prob_scale", "activation_scale"),
)
"""These say how another engine would round activations, keys and values. No weight depends on them."""


def tensors_of(weight: str, stored: Container[str]) -> list[str]:
    """Those that make up a weight, the codes first. For a weight that is not quantised, that is only itself."""
    if not weight.endswith(".weight"):
        return [name for name in (weight, weight + STACK_SCALES) if name in stored]
    module = weight.removesuffix(".weight")
    codes = [module + end for end in (*_CODES, ".weight") if module + end in stored]
    return codes + [module + end for end in _BESIDE_CODES if module + end in stored] if codes else []


def weight_of(name: str) -> str:
    """What a tensor would be called if it were not packed."""
    return name.rpartition(".")[0] + ".weight" if name.endswith(_CODES) else name
