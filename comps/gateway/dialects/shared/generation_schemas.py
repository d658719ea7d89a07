"""The parameters of generation, which several dialects take under OpenAI's and vLLM's names."""

import dataclasses
import json
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt

from ...engine.request import Chat, FrameParams, ParamNames, Request, SamplingParams
from ...structured.constraints import ToolOptions
from . import other_parameters as others
from .body import EMPTY, STRING_AS_LIST, Body, Json, Unsupported, at_most
from .format_schemas import FormatBody
from .media_schemas import MediaIoOptions, ProcessorKwargs
from .reasoning_schemas import ReasoningBody

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}

_NO_LIMIT = 2**32
MAX_TOP_LOGPROBS = 20

TokenId = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ModelBody(Body):
    model: str | None = Field(None, description="A name of the served model or of an adapter. Default: the model.")


class TruncationBody(Body):
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="A longer chat loses its oldest turns. -1 is what leaves room for the answer."
    )

    @classmethod
    def translated(cls, values: Json) -> Json:
        if values.get("truncate_prompt_tokens") == 0:
            raise ValueError("truncate_prompt_tokens must be positive, or -1")
        asked = {"truncate_prompt_tokens": -1} if values.get("truncation") == "auto" else {}
        return super().translated(asked | values)


class PromptBody(Body):
    cache_salt: str | None = Field(
        None, min_length=1, max_length=1024, description="Requests that differ in it share no cached prefix or image."
    )
    media_io_kwargs: MediaIoOptions = Field(MediaIoOptions(), description="Which frames are taken of videos.")
    mm_processor_kwargs: Annotated[ProcessorKwargs, at_most(4096)] = Field(
        ProcessorKwargs(), description="Settings of the model's image processor, such as max_pixels."
    )

    def frames(self) -> FrameParams:
        """vLLM's clients give these in either place."""
        video, processor = self.media_io_kwargs.video, self.mm_processor_kwargs
        return FrameParams(processor.num_frames or video.num_frames, processor.fps or video.fps)

    def processor_kwargs(self) -> str:
        return json.dumps(values) if (values := self.mm_processor_kwargs.model_extra) else ""


class GenerationBody(PromptBody, FormatBody):
    """The checkpoint's generation_config.json overrules the defaults of the sampling parameters."""

    max_tokens: int | None = Field(None, ge=1, description="A cap, as is the end of the context. -1 is none.")
    max_completion_tokens: int | None = Field(None, ge=1, description="It wins over max_tokens.")
    min_tokens: int = Field(0, ge=0, lt=2**32, description="Nothing stops the answer before it has this many.")
    temperature: float = Field(1.0, ge=0, le=100, description="0 is greedy.")
    do_sample: bool | None = Field(None, description="False is greedy. True overrules a greedy checkpoint.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**32, description="0 and -1 keep all tokens.")
    min_p: float = Field(0.0, ge=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    allowed_token_ids: list[TokenId] = Field([], max_length=1 << 18, description="No other token is picked.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), STRING_AS_LIST] = Field([])
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = Field(True, description="False spells them out in the answer, except its end token.")
    stream: bool = False

    @classmethod
    def translated(cls, values: Json) -> Json:
        """Takes other servers' names for our parameters."""
        values = super().translated(values)
        values |= {name: _NO_LIMIT for name in ("max_tokens", "max_completion_tokens") if values.get(name) == -1}
        if values.get("stop") == []:
            del values["stop"]
        for name in sorted(values.keys() & others.SYNONYMS.keys()):
            ours = others.SYNONYMS[name]
            if values[name] not in EMPTY and values.setdefault(ours, values[name]) != values[name]:
                raise ValueError(f"{name} contradicts {ours}; give only {ours}")
        # The smallest limit holds, and a negative one is none.
        for name in others.TOKEN_LIMITS.difference(cls.model_fields).intersection(values):
            if type(limit := values[name]) is not int:
                raise ValueError(f"{name} must be a whole number")
            ours = "max_completion_tokens" if "max_completion_tokens" in values else "max_tokens"
            if limit >= 0 and type(values.setdefault(ours, limit)) is int:
                values[ours] = min(values[ours], limit)
        penalties = [values.get(f"{kind}_penalty", 0) for kind in ("frequency", "presence")]
        if any(penalties) or values.get("repetition_penalty", 1) != 1:
            for name, whole in others.PENALTY_WINDOWS.items():
                if values.get(name, -1) not in whole:
                    raise ValueError(f"{name} is not supported; penalties look back over the whole sequence")
        return values

    def sampling(self, **overruling: Any) -> SamplingParams:
        """Each field that was sent goes to the parameter of its name."""
        given = self.model_dump(include=_SAMPLING_FIELDS, exclude_unset=True)
        given["max_tokens"] = self.max_completion_tokens or self.max_tokens
        if self.seed == -1:
            del given["seed"]
        if self.do_sample is False:
            given["temperature"] = 0
        return SamplingParams(**given | overruling)


class ChatParameters(GenerationBody, ReasoningBody):
    unsupported: ClassVar[Unsupported] = others.IN_CHAT

    def request(
        self, request_id: str, chat: Chat, sampling: SamplingParams, tools: ToolOptions, names: ParamNames
    ) -> Request:
        return Request(
            request_id,
            dataclasses.replace(chat, template_variables=self.chat_template_kwargs),
            self.cache_salt,
            sampling,
            format=self.format(),
            tools=tools,
            reasoning=self.reasoning(),
            frames=self.frames(),
            processor_kwargs=self.processor_kwargs(),
            truncate_to=self.truncate_prompt_tokens if isinstance(self, TruncationBody) else None,
            names=names,
        )
