"""What --dtype, --quantization and --kv-cache-dtype come to for each back end."""

from dataclasses import dataclass
from typing import Literal

from ..common import host
from ..common.devices import Gpu
from ..common.settings import DTypeName, Float

Quantization = Literal["int8", "int4"]
StoredFormat = Literal[
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
    "auto-round",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
]
"""vLLM's values of --quantization for a checkpoint's own format. Some also choose among its kernels."""

KvType = Float | Literal["int16", "int8"]

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1}
# Of the matrices that get so many bits, with their scales. rounding/widths.py says which do.
_NATIVE_BYTES = {"int8": 1.02, "int4": 0.55}
_TORCH_BYTES = {"int8": 1.02, "int4": 0.6}


@dataclass(frozen=True)
class Wanted:
    """All that a precision depends on, besides this machine's CPU."""

    dtype: DTypeName = "auto"
    quantization: Quantization | None = None
    gpus: tuple[Gpu, ...] = ()
    stored: Float | Literal["int8"] = "float32"
    """The type of the checkpoint's matrices."""

    kv_cache: KvType | Literal["auto"] = "auto"

    is_quantised: bool = False
    """Whether some of the checkpoint's matrices are, in safetensors. `stored` is then the type of the others."""

    def kv_cache_or(self, default: KvType) -> KvType:
        return default if self.kv_cache == "auto" else self.kv_cache


@dataclass(frozen=True)
class Precision:
    weights: Float | None
    """What weights are rounded to; None leaves them as stored."""

    arithmetic: Float
    kv_cache: KvType
    bytes_per_weight: float
    quantization: Quantization | None = None

    keeps_stored: bool = False
    """Whether a checkpoint's quantised matrices are held as they are. What is said above is then of the others."""

    def extra_kv_bytes(self, head_dim: int) -> int:
        """For each token and KV head, beside the values. kernels/src/cache.h has the layout of the integer types."""
        return {"int16": 8, "int8": 8 + 2 * -(-head_dim // 32)}.get(self.kv_cache, 0)


def for_native(wanted: Wanted) -> Precision:
    """Unless told otherwise, weights stay as they are stored. An IR's 8-bit ones are read as float32."""
    kv_cache = wanted.kv_cache_or("int16")
    if wanted.quantization:
        return Precision(None, "float32", kv_cache, _NATIVE_BYTES[wanted.quantization], wanted.quantization, True)
    if wanted.dtype != "auto":
        return Precision(wanted.dtype, "float32", kv_cache, WIDTHS[wanted.dtype], keeps_stored=True)
    width = 4 if wanted.stored == "int8" else WIDTHS[wanted.stored]
    return Precision(None, "float32", kv_cache, width, keeps_stored=True)


def for_openvino(wanted: Wanted) -> Precision:
    """In memory a weight is as wide as the arithmetic. At int8, 64 weights share a float32 scale."""
    dtype, quantization = wanted.dtype, "int8" if wanted.stored == "int8" else wanted.quantization
    weights = None if dtype == "auto" else dtype
    # int8 weights are multiplied by activations that are quantised on the fly, which starts from float32.
    narrow = dtype == "bfloat16" or (dtype == "auto" and not quantization and not wanted.is_quantised)
    if narrow and host.has_fast_bfloat16() and wanted.kv_cache == "auto":  # this arithmetic takes no other cache
        return Precision(weights, "bfloat16", "bfloat16", 1 + 4 / 64 if quantization else 2, quantization)
    kv_cache = wanted.kv_cache_or("float32" if dtype == "float32" else "float16")
    return Precision(weights, "float32", kv_cache, 1 + 4 / 64 if quantization else 4, quantization)


def for_torch(wanted: Wanted) -> Precision:
    """Unless told otherwise, the arithmetic follows the hardware, whatever the weights are stored in."""
    dtype, gpus = wanted.dtype, wanted.gpus
    narrow: Float = "bfloat16" if dtype != "float16" and all(gpu.has_bfloat16 for gpu in gpus) else "float16"
    in_hardware = bool(gpus) or (narrow == "bfloat16" and host.has_fast_bfloat16())
    weights: Float = "float32" if dtype == "float32" or (dtype == "auto" and not in_hardware) else narrow
    width = _TORCH_BYTES[wanted.quantization] if wanted.quantization else WIDTHS[weights]
    arithmetic: Float = weights if in_hardware else "float32"
    return Precision(weights, arithmetic, wanted.kv_cache_or(weights), width, wanted.quantization, keeps_stored=True)
