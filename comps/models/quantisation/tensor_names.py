"""What the tensors of a quantised module are called, in any format."""

from collections.abc import Container

_AFTER_WEIGHT = ("_scale", "_scale_inv", "_zero_point", "_g_idx", "_shape", "_global_scale", "_scale_2")
"""These lengthen the name of a module's weight, or of a stack of experts."""

_AFTER_MODULE = (".scales", ".qzeros", ".g_idx")

FOR_ACTIVATIONS = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".input_global_scale", ".input_scale_ub", ".kv_scale", ".prob_scale", "activation_scale"),
)
"""These say how another engine would round activations, keys and values. No weight depends on them."""


def tensors_of(weight: str, stored: Container[str]) -> list[str]:
    """Those that make up a weight, the codes first. For a weight that is not quantised, that is only itself."""
    module = weight.removesuffix(".weight")
    codes = [name for name in (module + ".qweight", weight + "_packed", weight) if name in stored]
    if not codes:
        return []
    others = [weight + end for end in _AFTER_WEIGHT] + [module + end for end in _AFTER_MODULE]
    return codes + [name for name in others if name in stored]


def weight_of(name: str) -> str:
    """What a tensor would be called if it were not packed."""
    return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else name.removesuffix("_packed")
