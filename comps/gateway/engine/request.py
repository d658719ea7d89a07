"""The one request that the engine runs, whichever dialect it came in. Its values have been validated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...v1.membership_pb2 import Adapter
from ...v1.scheduler_pb2 import GenerateRequest
from ...v1.tokenizer_pb2 import ToolCall
from ..structured.constraints import Format, ToolOptions


@dataclass(frozen=True)
class Image:
    """A picture, a document or a video. Its bytes decide which."""

    url: str
    param: str
    """Where the body has it."""

    detail: Literal["auto", "low", "high"] = "auto"
    is_base64: bool = False
    """Whether `url` is bare base64. Making a data URL of it would copy megabytes."""

    is_file: bool = False
    """Whether it was given as a document or a video, which matters only to the error for what is neither."""

    pages: str | None = None
    """As in "1-3,7,10-". It is read only when its file is, since a body has room for millions of ranges."""

    dpi: float | None = None


@dataclass(frozen=True)
class FrameParams:
    """For each video of a request. Where a setting is None, the model's publisher decides."""

    num_frames: int | None = None
    fps: float | None = None
    start_s: float = 0
    duration_s: float | None = None


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Image]
    name: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, to which no chat template is applied."""

    items: Sequence[str | list[int]]
    add_special_tokens: bool
    keeps_end: bool = True
    """Whether truncation takes the start of each, or else its end."""


@dataclass(frozen=True)
class SamplingParams:
    """Where a setting is None, the checkpoint's holds."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    do_sample: bool = False
    """Whether to overrule a greedy checkpoint."""

    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    max_tokens: int | None = None
    """The context's end comes first, if it is nearer."""

    default_max_tokens: int | None = None
    """The dialect's, which the checkpoint's max_new_tokens overrules."""

    logprobs: int | None = None
    """How many of the likeliest tokens to list beside each chosen one."""

    prompt_logprobs: int | None = None
    """The same for each token of the prompt."""

    echo: bool = False


@dataclass(frozen=True)
class ReasoningParams:
    """Where a setting is None, the chat template and the model decide."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    """The most tokens of a thought."""

    include: bool = True
    """Whether the events have the thought's text."""


@dataclass(frozen=True)
class PoolingParams:
    """The checkpoint decides what is left out."""

    method: Literal["last", "mean"] | None = None
    normalize: bool = False
    dimensions: int | None = None


@dataclass(frozen=True)
class ParamNames:
    """What the dialect calls the parameters that an error may name."""

    prompt: str = "messages"
    detail: str | None = "detail"
    thinking: str = "reasoning_effort"
    thinking_budget: str = "thinking_token_budget"


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Chat | RawPrompts
    cache_salt: str | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    pooling: PoolingParams = field(default_factory=PoolingParams)
    format: Format | None = None
    tools: ToolOptions = field(default_factory=ToolOptions)
    reasoning: ReasoningParams = field(default_factory=ReasoningParams)
    frames: FrameParams = field(default_factory=FrameParams)
    processor_kwargs: str = ""
    """A JSON object for the encoder, or empty."""

    truncate_to: int | None = None
    """The most tokens to keep of a prompt, or -1 for what leaves room for an answer. None keeps all."""

    names: ParamNames = field(default_factory=ParamNames)
    adapter: Adapter | None = None
    """As the mesh had it when the request came, so that all of its sequences get the same weights."""

    def sequence(self, **fields: Any) -> GenerateRequest:
        """With these fields, and those that all of its sequences share."""
        if self.adapter:
            fields |= {"adapter": self.adapter.name, "adapter_digest": self.adapter.digest}
        return GenerateRequest(request_id=self.id, cache_salt=self.cache_salt, **fields)
