"""The flags of the commands that are not services."""

import typing
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..common.settings import (
    REPEATED,
    SCHEDULER_PORT,
    DeviceOptions,
    MemberOptions,
    ModelOptions,
    Port,
    PrecisionOptions,
    ServiceSettings,
    Settings,
    Size,
    ThreadOptions,
)
from ..gateway.settings import GatewayOptions
from ..llm_stage.backend_info import BackendName
from ..llm_stage.settings import BACKEND_DEFAULTS, StageOptions, StageSettings
from ..scheduler.settings import SchedulerOptions
from ..tokenizer.settings import TokenizerOptions
from ..vision_encoder.settings import EncoderOptions, PixelOptions


def _check_backends(text: str) -> str:
    known = typing.get_args(BackendName)
    if any(name.strip() not in known for name in text.split(",")):
        raise ValueError(f"expected {', '.join(known)}, or a comma list with one per stage")
    return text


class VllmOptions(Settings):
    """Accepted so that vLLM's command lines run. Each description says why the flag has no effect."""

    tokenizer_mode: str | None = Field(None, description="No effect: the checkpoint's files decide the tokenizer.")
    enable_chunked_prefill: bool = Field(False, description="No effect: long prompts are always cut into chunks.")
    distributed_executor_backend: str | None = Field(None, description="No effect: stages are always processes.")
    disable_log_requests: bool = Field(False, description="No effect: prompts are never logged.")
    swap_space: float | None = Field(None, description="No effect: pre-empted sequences are recomputed, not swapped.")
    trust_remote_code: bool = Field(False, description="No effect: code in a checkpoint is never run.")
    enable_auto_tool_choice: bool = Field(False, description="No effect: tool_choice auto is always served.")
    enable_log_requests: bool = Field(False, description="No effect: prompts are never logged.")
    disable_log_stats: bool = Field(False, description="No effect: statistics go to /metrics only.")
    uvicorn_log_level: str | None = Field(None, description="No effect: --log-level holds for all services.")
    disable_uvicorn_access_log: bool = Field(False, description="No effect: --log-level warning logs no requests.")
    async_scheduling: bool = Field(False, description="No effect: the scheduler is a process of its own.")
    disable_custom_all_reduce: bool = Field(False, description="No effect: ranks use torch's own collectives.")
    mm_encoder_tp_mode: str | None = Field(None, description="No effect: the encoder is never cut into ranks.")
    mm_processor_cache_type: str | None = Field(None, description="No effect: pixels stay in the encoder.")
    block_size: int | None = Field(None, description="No effect: a KV block always holds 32 tokens.")
    load_format: Literal["auto", "safetensors"] = Field("auto", description="No effect: the files decide the format.")
    runner: str | None = Field(None, description="No effect: every mesh both generates and embeds.")
    task: str | None = Field(None, description="No effect: every mesh both generates and embeds.")
    enable_prompt_tokens_details: bool = Field(False, description="No effect: usage always has the cached tokens.")
    enable_request_id_headers: bool = Field(False, description="No effect: X-Request-Id is always sent.")
    enable_reasoning: bool = Field(False, description="No effect: a model that thinks is detected.")
    enable_expert_parallel: bool = Field(False, description="No effect: -pp and -tp alone decide how a model is cut.")
    skip_mm_profiling: bool = Field(False, description="No effect: the encoder's memory is planned, not profiled.")
    max_log_len: int | None = Field(None, description="No effect: prompts are never logged.")
    chat_template_content_format: str | None = Field(None, description="No effect: the template's form is detected.")
    guided_decoding_backend: str | None = Field(None, description="No effect: grammars are always llguidance's.")
    attention_backend: str | None = Field(None, description="No effect: --backend decides the kernels.")
    compilation_config: str | None = Field(None, description="No effect: --backend decides the kernels.")
    seed: int | None = Field(None, description="No effect: a request that should repeat gives its own seed.")
    max_lora_rank: int | None = Field(None, description="No effect: each adapter is held at its own rank.")
    max_loras: int | None = Field(None, description="No effect: a step may mix all adapters.")
    max_cpu_loras: int | None = Field(None, description="No effect: all adapters stay loaded.")
    lora_dtype: str | None = Field(None, description="No effect: --dtype and the back end decide.")
    lora_extra_vocab_size: int | None = Field(None, description="No effect: an adapter that adds tokens is refused.")
    fully_sharded_loras: bool = Field(False, description="No effect: ranks cut an adapter as they cut its weights.")


def _device_sizes(value: object) -> object:
    """A bare number is in GiB."""
    if not isinstance(value, str):
        return value
    return [f"{size}GiB" if size.replace(".", "").strip().isdigit() else size for size in value.split(",")]


class LayoutOptions(PixelOptions, SchedulerOptions, StageOptions, PrecisionOptions, DeviceOptions, ModelOptions):
    """All that decides which layers go where."""

    backend: Annotated[str, AfterValidator(_check_backends)] | None = Field(
        None, description=f"native, openvino or torch, or a comma list with one per stage. {BACKEND_DEFAULTS}"
    )
    memory: Annotated[tuple[Size, ...], BeforeValidator(_device_sizes)] | None = Field(
        None, description="GiB of each device, as in 24,24,16, or one size for all. Default: what this machine has."
    )
    spare_stages: int = Field(0, ge=0, description="Stages on standby, to take the place of a lost one.")

    @property
    def backends(self) -> list[str]:
        return [name.strip() for name in self.backend.split(",")] if self.backend else []

    @model_validator(mode="after")
    def _check(self) -> Self:
        for backend in (self.backend or "").split(","):
            self.check_backend(backend.strip(), self.device)
        if self.pipeline_parallel_size and len(self.backends) not in (0, 1, self.pipeline_parallel_size):
            raise ValueError(f"--backend lists {len(self.backends)} back ends for {self.pipeline_parallel_size} stages")
        return self


class PlanSettings(LayoutOptions):
    json_: bool = Field(False, validation_alias="VLMESH_JSON", description="Print JSON.")


class ServeSettings(
    VllmOptions, TokenizerOptions, EncoderOptions, LayoutOptions, ThreadOptions, GatewayOptions, ServiceSettings
):
    config: Path | None = Field(None, description="A YAML file whose keys are these flags. Flags win over it.")
    parent_pid: int | None = Field(
        None, ge=1, description="The id of the process that starts `serve`, which then stops once that one has ended."
    )
    standby_schedulers: int = Field(0, ge=0, le=8, description="Schedulers on standby. They need Redis.")
    nnodes: int = Field(1, ge=1, description="Hosts that share the stages equally, this one included.")
    scheduler_port: Port | None = Field(
        None, description=f"The port that other hosts join. Default: {SCHEDULER_PORT} with --nnodes, else a free one."
    )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if taken := self.lora_modules.keys() & (self.served_model_name or [self.model]):
            raise ValueError(f"--lora-modules: {min(taken)} is the model's own name; give the adapter another")
        return self


class JoinSettings(
    StageOptions, PrecisionOptions, DeviceOptions, ThreadOptions, ModelOptions, MemberOptions, ServiceSettings
):
    host: str = Field("", description="The address to listen on. Default: the one that faces the scheduler.")
    stages: int = Field(1, ge=1, description="The stages to run on this machine.")
    backend: BackendName | None = Field(None, description=BACKEND_DEFAULTS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_backend(self.backend, self.device)
        return self


class PairSettings(EncoderOptions, StageSettings):
    stage_index: int | None = Field(0, ge=0, description="The place in the pipeline to ask for.")
    encoder_port: Port = Field(0, description="The encoder's gRPC port; 0 takes a free one.")
    encoder_metrics_port: Port = Field(0, description="The encoder's /metrics, /health and /live; 0 takes a free one.")


def _base_url(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    if not url.startswith(("http://", "https://")):
        raise ValueError("expected an http:// or https:// URL")
    return url.rstrip("/").removesuffix("/v1")


class ClientOptions(Settings):
    url: Annotated[str, AfterValidator(_base_url)] = Field("http://127.0.0.1:8000", description="The server's URL.")
    api_key: str | None = Field(
        None,
        pattern=r"^[!-~]+$",
        description="Sent as a bearer token. Default: the generated key, for a gateway on this machine.",
    )
    cacert: Path | None = Field(
        None, description="For an https URL: the server's certificate or its CA's, as PEM. Default: the system's CAs."
    )


class AskingOptions(ClientOptions):
    model: str | None = Field(None, description="The model's name. Default: the first that the server lists.")
    image: Annotated[list[Path], REPEATED] = Field([], description="A picture to ask about; may be repeated.")
    detail: Literal["auto", "low", "high"] = Field("auto", description="How finely pictures are tiled.")
    temperature: float = Field(0.0, ge=0, description="0 is greedy.")


class ChatSettings(AskingOptions):
    prompt: str | None = Field(None, description="One question. Without it, questions are read from standard input.")
    file: Annotated[list[Path], REPEATED] = Field([], description="A PDF, a TIFF or a video; may be repeated.")
    pages: str | None = Field(None, description="Of each document, as in 1-3,7,10-. Default: all.")
    dpi: float | None = Field(None, gt=0, description="Of their pages. Default: all that the model can use.")
    num_frames: int | None = Field(None, ge=1, description="The most frames to take of a video.")
    fps: float | None = Field(None, gt=0, description="Frames to take for each second of a video.")
    system: str | None = Field(None, description="A system message.")
    reasoning_effort: str | None = Field(None, description="Such as low or high to switch thinking on, or none.")
    max_tokens: int | None = Field(None, ge=1, description="The most tokens in an answer.")

    @property
    def attached(self) -> list[Path]:
        return [*self.image, *self.file]


class StatusSettings(ClientOptions):
    output: Literal["table", "json"] = Field("table", description="How to print.")


class BenchSettings(AskingOptions):
    clients: int = Field(1, ge=1, le=4096, description="Requests open at once.")
    requests: int | None = Field(None, ge=1, description="Requests in all. Default: 4 per client.")
    input_tokens: int = Field(128, ge=1, le=1 << 20, description="Words per prompt; each is one token in most models.")
    output_tokens: int = Field(64, ge=1, description="Tokens per answer.")
    endpoint: Literal["chat", "completions"] = Field("chat", description="The route to load.")
    ignore_eos: bool = Field(True, description="Ask for answers of full length. Turn off if the server refuses it.")
    seed: int | None = Field(None, description="Fixes the prompts. Default: new ones, so that no cache knows them.")
    output: Literal["table", "json"] = Field("table", description="How to print.")
