"""What a stage's settings come to on given hardware. A stage and `vlmesh plan` both ask here."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from ..common import host
from ..common.devices import GPU_RUNTIME_BYTES, Gpu
from ..common.errors import VlmeshError
from ..common.settings import DTypeName, Float
from ..layers.features import features_of
from ..models.family import Model
from ..models.spec import EMBEDDING, DecoderSpec
from ..planning.layer_sizes import stored_widths
from ..v1.membership_pb2 import Capacity
from .backend_choice import choose_backend
from .precision import WIDTHS, Precision, Wanted
from .rounding.widths import rounding_of
from .settings import StageSettings


@dataclass(frozen=True)
class Setup:
    backend: str
    devices: tuple[str, ...]
    """One per rank, by torch's names."""

    precision: Precision
    capacity: Capacity
    note: str
    """Why it is not the back end or the type that was asked for, or that would be the default elsewhere. Else empty."""


def check_tensor_parallel_size(spec: DecoderSpec, size: int) -> None:
    if size not in (sizes := spec.tensor_parallel_sizes()):
        raise VlmeshError(
            f"--tensor-parallel-size {size} does not divide the model's {spec.num_heads} heads and "
            f"{spec.num_kv_heads} KV heads; these sizes do: {', '.join(map(str, sizes))}"
        )


def set_up(settings: StageSettings, gpus: tuple[Gpu, ...], model: Model) -> Setup:
    """`gpus` has one per rank, or none for a stage on the CPU."""
    num_ranks = settings.tensor_parallel_size
    stored: Float | Literal["int8"] = "int8" if model.stored_int8 else model.stored_dtype
    dtype = _safe_dtype(settings.dtype, gpus, model.decoder)
    if settings.quantization and not settings.rounding:
        _check_format(settings.quantization, model.quant_method)
    wanted = Wanted(dtype, settings.rounding, gpus, stored, settings.kv_cache_dtype, bool(model.schemes))
    used = features_of(model.decoder, has_adapters=bool(model.adapter_parameters))
    backend, note = choose_backend(settings.backend, wanted, num_ranks, used)
    if dtype != settings.dtype:
        note = "; ".join(filter(None, [note, "it computes in float32, since the GPU has no bfloat16"]))
    precision = backend.precision(wanted)
    if gpus:
        memory = int(min(gpu.memory_bytes for gpu in gpus) * settings.gpu_memory_utilization)
    else:
        memory = host.memory_bytes() // num_ranks
    head_dims = {attention.head_dim for attention in model.decoder.attentions.values()}
    # Beside a tied head or compressed layers, the table would be a large part of what the stage holds.
    spills_table = (model.is_tied or wanted.is_quantised or bool(wanted.quantization)) and not model.stored_int8
    capacity = Capacity(
        num_ranks=num_ranks,
        on_gpu=bool(gpus),
        memory_bytes=settings.memory or memory,
        runtime_bytes=GPU_RUNTIME_BYTES if gpus else backend.cpu_runtime_bytes,
        bytes_per_weight=precision.bytes_per_weight,
        bytes_per_activation=WIDTHS[precision.arithmetic],
        bytes_per_kv_value=WIDTHS[precision.kv_cache],
        extra_bytes_per_kv_head=max(map(precision.extra_kv_bytes, head_dims), default=0),
        bytes_per_embedding_value=4 if EMBEDDING in model.schemes else WIDTHS[wanted.stored],
        embedding_on_disk=spills_table and not gpus and host.has_temporary_disk(),
        adapter_bytes=[count * WIDTHS[precision.arithmetic] for count in model.adapter_parameters],
        offload_bytes=int(settings.cpu_offload_gb * 2**30) if gpus else 0,
        kv_cache_bytes=-(-(settings.kv_cache_memory or 0) // num_ranks),
    )
    if precision.keeps_stored and (wanted.is_quantised or wanted.quantization == "int4"):

        def width(module: str) -> float:
            rounding = rounding_of(module, wanted.quantization, model.decoder.num_layers)
            return backend.precision(replace(wanted, quantization=rounding)).bytes_per_weight

        layers, capacity.head_bytes_per_weight = stored_widths(model, width)
        capacity.layer_bytes_per_weight[:], capacity.bytes_per_weight = layers, sum(layers) / len(layers)
    devices = tuple(f"cuda:{gpu.index}" for gpu in gpus) or ("cpu",) * num_ranks
    return Setup(backend.name, devices, precision, capacity, note)


def _check_format(name: str, method: str) -> None:
    if method not in (("awq", "gptq") if name == "moe_wna16" else (re.sub("_(marlin|fp4|mixed)$", "", name),)):
        found = f"is {method}" if method else "is not quantised"
        advice = "" if method else ", or give int8 or int4 to compress the weights as they load"
        raise VlmeshError(
            f"--quantization {name} names a stored format, and this checkpoint {found}; "
            f"leave the flag out, since no format needs it{advice}"
        )


def _safe_dtype(asked: DTypeName, gpus: tuple[Gpu, ...], spec: DecoderSpec) -> DTypeName:
    if not spec.overflows_float16:
        return asked
    if asked == "float16":
        raise VlmeshError("--dtype float16 cannot hold this model's hidden states; leave it out, or give bfloat16")
    return asked if all(gpu.has_bfloat16 for gpu in gpus) else "float32"
