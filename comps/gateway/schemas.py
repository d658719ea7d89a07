"""Request bodies. A null counts as absent, and unknown keys are ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CHOICES = 128

# Parameters that would change the answer and that we lack, each with the values at which it changes nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
}

TokenId = Annotated[int, Field(ge=0, lt=2**32, strict=True)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values


class ImageUrl(Body):
    url: str = Field(description="An http, https or file URL, or a data URL: data:image/png;base64,...")
    detail: Literal["auto", "low", "high"] = "auto"


class Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the key {self.type}")
        return self

    @property
    def image(self) -> ImageUrl | None:
        return self.image_url if self.type == "image_url" else None


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class StreamOptions(Body):
    include_usage: bool = False


class ModelBody(Body):
    model: str | None = Field(None, description="The served model's name; it may be left out.")


class GenerationBody(ModelBody):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100, description="0 is greedy.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**32, description="0 and -1 keep all tokens.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=64),
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: Any) -> Any:
        for name, neutral in _UNSUPPORTED.items():
            if isinstance(values, dict) and values.get(name) is not None and values[name] not in neutral:
                raise ValueError(f"{name} is not supported")
        return values


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_generation_prompt: bool = True


def _as_prompts(prompt: object) -> list[Any]:
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        prompts = prompt
    else:
        prompts = [prompt]
    for item in prompts:
        if not isinstance(item, str | list):
            raise ValueError("expected text, a list of token ids, or a list of either")
        if isinstance(item, list) and not all(type(i) is int and 0 <= i < 2**32 for i in item):
            raise ValueError("token ids must be whole numbers from 0 up to the size of the vocabulary")
    return prompts


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[int]],
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_logprobs(cls, values: Any) -> Any:
        """Here it is a count, and 0 still asks for the logprob of each chosen token."""
        if isinstance(values, dict) and type(values.get("logprobs")) is int:
            raise ValueError("logprobs is not supported")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"{len(self.prompt)} prompts with n={self.n} are more than {MAX_CHOICES} choices")
        return self


class TokenizeBody(ModelBody):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool = True
    add_generation_prompt: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(ModelBody):
    tokens: list[TokenId] = Field(max_length=1 << 20)
