"""A stage's flags."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ..common import host
from ..common.settings import (
    DeviceSettings,
    DTypeName,
    GrpcServiceSettings,
    MemberOptions,
    ModelOptions,
    PrecisionOptions,
    Settings,
    Size,
    ThreadOptions,
)

BackendName = Literal["openvino", "torch"]


class StageOptions(Settings):
    tensor_parallel_size: int = Field(1, ge=1, description="Ranks inside each stage, each with a slice of every layer.")
    quantization: Literal["int8"] | None = Field(None, description="Compress the decoder's weights as they load.")
    kv_cache_memory: Size | None = Field(
        None, description="Each stage's KV pool, as in 2GiB. Default: the room left on a GPU; a quarter of it on a CPU."
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of each GPU's memory to use.")
    cpu_offload_gb: float = Field(0, ge=0, description="GiB of layers per GPU to keep in host memory.")
    step_timeout: float = Field(600, gt=0, description="Seconds after which a step counts as hung and its stage exits.")

    def default_backend(self, dtype: DTypeName, on_gpu: bool) -> BackendName:
        """OpenVINO, unless something is asked for that only torch has."""
        # OpenVINO widens 16-bit weights to the arithmetic that the CPU has.
        stays_narrow = dtype == "float16" or (dtype == "bfloat16" and not host.has_fast_bfloat16())
        needs_torch = on_gpu or self.tensor_parallel_size > 1 or (stays_narrow and not self.quantization)
        return "torch" if needs_torch else "openvino"

    def check_backend(self, backend: str | None, device: str) -> None:
        torch_only = "--tensor-parallel-size" if self.tensor_parallel_size > 1 else device == "cuda" and "--device cuda"
        if self.quantization and (backend == "torch" or torch_only):
            raise ValueError(f"--quantization int8 needs the openvino back end, so no {torch_only or 'torch'}")
        if backend == "openvino" and torch_only:
            raise ValueError(f"{torch_only} needs the torch back end, not openvino")


class StageSettings(
    StageOptions, DeviceSettings, PrecisionOptions, ThreadOptions, ModelOptions, MemberOptions, GrpcServiceSettings
):
    backend: BackendName | None = Field(None, description="Default: openvino on a CPU, torch on a GPU.")
    memory: Size | None = Field(None, description="The memory of each rank. Default: what its device or container has.")
    stage_index: int | None = Field(None, ge=0, description="The place in the pipeline to ask for.")
    spare: bool = Field(False, description="Stay on standby until a stage of a running mesh is lost.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_backend(self.backend, self.device)
        return self
