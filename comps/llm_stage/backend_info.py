"""What each back end can do. Flags are checked, back ends chosen and memory planned by this, with no runtime loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from .. import kernels
from ..common import host
from ..layers import Feature, native
from .precision import KvType, Precision, Quantization, Wanted, for_native, for_openvino, for_torch

BackendName = Literal["native", "openvino", "torch"]


@dataclass(frozen=True)
class BackendInfo:
    name: BackendName
    path: str
    """Its class, as module:name under `backends`."""

    features: frozenset[Feature]
    devices: tuple[str, ...]
    quantizations: tuple[Quantization, ...]

    kv_types: tuple[KvType, ...]
    """The values of --kv-cache-dtype that it takes, besides auto."""

    precision: Callable[[Wanted], Precision]
    cpu_runtime_bytes: int
    """The resident size of a stage's process before it has weights."""

    exact: bool = True
    """Whether it takes --dtype float32."""

    ranks_path: str = ""
    """Its class for several tensor-parallel ranks, if it has one."""

    unavailable: Callable[[Wanted], str] = lambda _: ""
    """Why it cannot run on this machine, or ""."""

    suits: Callable[[Wanted], bool] = lambda _: True
    """Where it does not, it is the default only if no other is able."""

    state_layout: Callable[[], str | None] = lambda: None
    """What else than the model decides how a recurrent state lies in its memory."""


def _openvino_unavailable(wanted: Wanted) -> str:
    """Its own error would come only after the weights are read, in a stage that is then started again."""
    if host.is_arm() and not (wanted.dtype == wanted.kv_cache_or("float32") == "float32" and host.has_sve()):
        return "on ARM its paged attention needs a CPU with SVE and --dtype float32"
    return ""


def _openvino_suits(wanted: Wanted) -> bool:
    """It widens 16-bit and quantised weights to the arithmetic that the CPU has, and torch can leave them narrow."""
    precision = for_openvino(wanted)
    widens = wanted.dtype in ("bfloat16", "float16") and precision.bytes_per_weight > 2
    return not (widens or (wanted.is_quantised and wanted.dtype != "float32") or host.is_arm())


_IN_ORDER_OF_PREFERENCE = (
    BackendInfo(
        "native",
        "native.backend:NativeBackend",
        native.FEATURES,
        ("cpu",),
        ("int8", "int4"),
        ("int16", "int8"),
        for_native,
        cpu_runtime_bytes=130_000_000,
        exact=False,
        unavailable=lambda _: kernels.unavailable(),
        suits=lambda wanted: wanted.stored != "int8",  # it would widen those weights, or round them again
        state_layout=kernels.instruction_set,
    ),
    BackendInfo(
        "openvino",
        "openvino.backend:OpenVinoBackend",
        frozenset({"causal attention", "sliding windows"}),
        ("cpu",),
        ("int8",),
        ("float32", "float16"),
        for_openvino,
        cpu_runtime_bytes=300_000_000,
        unavailable=_openvino_unavailable,
        suits=_openvino_suits,
    ),
    BackendInfo(
        "torch",
        "torch.decoder:Decoder",
        frozenset(get_args(Feature)) - {"tile attention", "transformers' other activations"},
        ("cpu", "cuda"),
        ("int8", "int4"),
        ("float32", "bfloat16", "float16"),
        for_torch,
        cpu_runtime_bytes=620_000_000,
        ranks_path="torch.ranks:RankGroup",
        suits=lambda wanted: not wanted.quantization,  # on a CPU it dequantises at every step
    ),
)
BACKENDS: dict[str, BackendInfo] = {info.name: info for info in _IN_ORDER_OF_PREFERENCE}
