"""A stage's flags."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ..common.settings import (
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
    quantization: Literal["int8"] | None = Field(None, description="Compress the decoder's weights as they load.")
    kv_cache_memory: Size | None = Field(
        None, description="Each stage's KV pool, as in 2GiB. Default: a quarter of what its weights leave free."
    )

    def check_backend(self, backend: str) -> None:
        if self.quantization and backend == "torch":
            raise ValueError("--quantization int8 needs the openvino back end, not torch")


class StageSettings(StageOptions, PrecisionOptions, ThreadOptions, ModelOptions, MemberOptions, GrpcServiceSettings):
    backend: BackendName = Field("openvino", description="What computes the layers.")
    memory: Size | None = Field(None, description="Memory for weights and KV pool. Default: the container's limit.")
    stage_index: int | None = Field(None, ge=0, description="The place in the pipeline to ask for.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_backend(self.backend)
        return self
