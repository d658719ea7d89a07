"""What --dtype and --quantization come to for a back end on this machine."""

from dataclasses import dataclass
from typing import Literal

from ..common import host
from ..common.settings import DTypeName

Float = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class Precision:
    weights: Float | None
    """What weights are rounded to; None leaves them as stored."""

    arithmetic: Float
    kv_cache: Float
    int8: bool = False

    @property
    def bytes_per_weight(self) -> float:
        """In memory, a weight is as wide as the arithmetic. At int8, 64 weights share a float32 scale."""
        return 1 + 4 / 64 if self.int8 else 4 if self.arithmetic == "float32" else 2


def choose_precision(backend: str, dtype: DTypeName, quantization: str | None = None) -> Precision:
    """Unless told otherwise, the arithmetic follows the CPU, whatever the weights are stored in."""
    int8 = quantization == "int8"
    if dtype == "float32":
        return Precision(dtype, dtype, dtype, int8)
    if backend == "torch":
        chosen: Float = dtype if dtype != "auto" else "bfloat16" if host.has_fast_bfloat16() else "float32"
        return Precision(chosen, chosen, chosen)
    weights = None if dtype == "auto" else dtype
    # int8 weights are multiplied by activations that are quantised on the fly, which starts from float32.
    if host.has_fast_bfloat16() and (dtype == "bfloat16" or (dtype == "auto" and not int8)):
        return Precision(weights, "bfloat16", "bfloat16", int8)
    return Precision(weights, "float32", "float16", int8)
