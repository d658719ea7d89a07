"""What to say of weights that do not load."""

from ...common.errors import VlmeshError


def unsupported(what: str) -> VlmeshError:
    """`what` is a plural."""
    return VlmeshError(
        f"{what} are not supported: download the model's original safetensors instead, "
        "or its AWQ, GPTQ, FP8 or compressed-tensors version with 4 or 8 bits"
    )
