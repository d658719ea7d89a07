"""A stage's flags."""

from typing import Literal, Self, get_args

from pydantic import ByteSize, Field, model_validator

from ..common.lora_modules import LoraModules
from ..common.settings import (
    DeviceSettings,
    GrpcServiceSettings,
    MemberOptions,
    ModelOptions,
    PrecisionOptions,
    Settings,
    Size,
    ThreadOptions,
)
from .backend_choice import able_backends, needs_of_flags
from .backend_info import BACKENDS, BackendName
from .precision import Quantization, StoredFormat

_ROUNDINGS: tuple[Quantization, ...] = get_args(Quantization)
BACKEND_DEFAULTS = "Default: torch on a GPU; on a CPU native, but openvino for --dtype float32 or an int8 IR."


class StageOptions(Settings):
    tensor_parallel_size: int = Field(1, ge=1, description="Ranks inside each stage, each with a slice of every layer.")
    quantization: Literal[Quantization, StoredFormat] | None = Field(
        None,
        description="int8 and int4 compress the decoder's weights as they load, unless they are stored quantised. "
        "The other values only check that the checkpoint is of that format, which needs no flag.",
    )
    kv_cache_dtype: Literal["auto", "float32", "bfloat16", "float16", "int16", "int8"] = Field(
        "auto", description="The type of keys and values. The integers are native's, and the floats the others'."
    )
    kv_cache_memory: Size | None = Field(
        None, description="Each stage's KV pool, as in 2GiB. Default: the room left on a GPU; a quarter of it on a CPU."
    )
    kv_mirror_memory: Size | None = Field(
        None,
        description="What a standby may use for copies of the KV cache and for layers that it holds ready. "
        "Default: three quarters of the room that a stage's weights would leave; beside a GPU, half of the host's.",
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of each GPU's memory to use.")
    cpu_offload_gb: float = Field(0, ge=0, description="GiB of layers per GPU to keep in host memory.")
    enforce_eager: bool = Field(False, description="Capture no CUDA graphs.")
    weight_cache_dir: str | None = Field(
        None, description="Where the native back end keeps packed weights. Default: ~/.cache/vlmesh."
    )
    weight_cache_size: ByteSize = Field(
        ByteSize(32 << 30), ge=0, description="The most that packed weights take on disk, as in 32GiB. 0 keeps none."
    )
    enable_lora: bool = Field(False, description="As in vLLM. --lora-modules is enough without it.")
    lora_modules: LoraModules = Field(
        {},
        description="LoRA adapters, each as NAME=PATH with a folder or a hub name. A request chooses one by giving its "
        "NAME as `model`.",
    )
    step_timeout: float = Field(600, gt=0, description="Seconds after which a step counts as hung and its stage exits.")
    embed_timeout: float = Field(
        1800, gt=0, description="Seconds after which stage 0 gives up on an image's embeddings, their wait included."
    )

    @property
    def rounding(self) -> Quantization | None:
        """What --quantization asks to be done to the weights."""
        return next((name for name in _ROUNDINGS if name == self.quantization), None)

    def needs_cpu(self, backend: str | None) -> bool:
        """`backend` may be a comma list."""
        needs = needs_of_flags(self.rounding, self.kv_cache_dtype, 1, "cuda")
        on_gpus = {name for name, info in BACKENDS.items() if all(need.is_met_by(info) for need in needs)}
        return not (on_gpus >= {name.strip() for name in backend.split(",")} if backend else on_gpus)

    def check_backend(self, backend: str | None, device: str) -> None:
        able_backends(needs_of_flags(self.rounding, self.kv_cache_dtype, self.tensor_parallel_size, device), backend)


class StageSettings(
    StageOptions, DeviceSettings, PrecisionOptions, ThreadOptions, ModelOptions, MemberOptions, GrpcServiceSettings
):
    backend: BackendName | None = Field(None, description=BACKEND_DEFAULTS)
    memory: Size | None = Field(None, description="The memory of each rank. Default: what its device or container has.")
    stage_index: int | None = Field(None, ge=0, description="The place in the pipeline to ask for.")
    spare: bool = Field(False, description="Stay on standby until a stage of a running mesh is lost.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_backend(self.backend, self.device)
        return self
