"""The bodies of OPEA's /v1/lvm."""

import string
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from ...limits import MAX_MESSAGES, MAX_SCHEMA_CHARACTERS, MAX_TEXT_CHARACTERS
from ..shared.body import EMPTY, STRING_AS_LIST, Body, Json, Unsupported, at_most, refused
from ..shared.generation_schemas import ChatParameters
from ..shared.other_parameters import IN_PLAIN_CHAT, PICTURES

DEFAULT_NEW_TOKENS = 512
_MAX_PATTERN_CHARACTERS = 64 << 10
_DEFAULTS = {"temperature": 0.01, "top_k": 10, "top_p": 0.95, "typical_p": 0.95, "repetition_penalty": 1.03}

Images = Annotated[list[str], Field(max_length=MAX_MESSAGES), STRING_AS_LIST]


Text = Annotated[str, at_most(MAX_TEXT_CHARACTERS)]
Label = Annotated[Any, at_most(MAX_SCHEMA_CHARACTERS)]


def _check_pattern(pattern: str) -> str:
    """Allows the two plain fields only, since str.format would also follow attributes and pad to any width."""
    fields = [field for _, *field in string.Formatter().parse(pattern) if field[0] is not None]
    if any(field not in (["context", "", None], ["question", "", None]) for field in fields):
        raise ValueError("it may hold only {context} and {question}; write any other brace twice")
    if ["question", "", None] not in fields or len(fields) > 8:
        raise ValueError("it needs {question}, and may have 8 fields at most")
    return pattern


def _show_defaults(schema: Json) -> None:
    for name, value in _DEFAULTS.items():
        schema["properties"][name]["default"] = value


class Retrieved(Body):
    b64_img_str: Images = Field([])
    transcript_for_inference: Text
    video_id: Label = None
    source_video: Label = None
    time_of_frame_ms: Label = None


class LvmBody(ChatParameters):
    """An LVMDoc has `image` and `prompt`, and an LVMVideoDoc `video_url` and its chunk in place of `image`.

    An LVMSearchedMultimodalDoc has `initial_query` and `metadata`. The other parameters are a chat's, but the defaults
    of sampling are OPEA's.
    """

    model_config = ConfigDict(json_schema_extra=_show_defaults)

    unsupported: ClassVar[Unsupported] = (
        # `text` is an earlier service's output.
        {
            key: refusal
            for key, refusal in IN_PLAIN_CHAT.items()
            if key not in ("image", "video_url", "prompt", "chat_template", "text")
        }
        | refused(" ".join(PICTURES.keys() - {"image"}), "use image")
        | refused("messages tools", "use /v1/chat/completions")
        | refused("num_return_sequences", "use /v1/chat/completions", 1)
        | refused("logprobs return_token_ids", "use /v1/chat/completions", False)
        | refused("top_logprobs", "use /v1/chat/completions", 0)
        | refused("tool_choice", "use /v1/chat/completions", "none", "auto", {"type": "none"}, {"type": "auto"})
        | refused("detail", "use /v1/chat/completions", "auto")
        | refused("truncate_prompt_tokens", "use /v1/chat/completions")
    )

    model: str | None = Field(None, description="An adapter or the model. It is ignored if the mesh has no adapters.")
    image: Images = Field([], description="Bare base64, or a list of such. An empty string means no image.")
    video_url: str = Field("", description="A URL of any kind that image_url takes.")
    chunk_start: float = Field(0, ge=0, lt=1e9, description="The second at which the part to watch begins.")
    chunk_duration: float | None = Field(None, gt=0, lt=1e9, description="Its length. Default: to the end.")
    prompt: Text | None = None
    initial_query: Text | None = None
    metadata: Annotated[list[Retrieved], BeforeValidator(lambda v: v[:1] if isinstance(v, list) else v)] = Field(
        [], description="What a retriever found. The first item is used."
    )
    chat_template: Annotated[str, at_most(_MAX_PATTERN_CHARACTERS), AfterValidator(_check_pattern)] | None = Field(
        None, description="For a retriever's output: a pattern with {context} and {question}."
    )
    max_new_tokens: int | None = Field(None, ge=1, description=f"Default: {DEFAULT_NEW_TOKENS}.")
    max_tokens: int | None = Field(None, ge=1, description="If both limits are given, the smaller one holds.")

    @classmethod
    def translated(cls, values: Json) -> Json:
        """The orchestrator mixes its own parameters and all earlier services' outputs into the body."""
        query = values.get("initial_query")
        if query is not None and (values.get("image") not in EMPTY or values.get("prompt") not in (*EMPTY, query)):
            raise ValueError("give image and prompt, or a retriever's initial_query and metadata, but not both")
        unused = ("metadata", "chat_template") if query is None else ("image", "prompt")
        used = {key: v for key, v in values.items() if key not in unused and (key, v) != ("chat_template", "")}
        return _DEFAULTS | super().translated(used)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.initial_query is None and self.prompt is None:
            raise ValueError("give image and prompt, or a retriever's initial_query and metadata")
        if self.initial_query is not None and not self.metadata:
            raise ValueError("metadata is empty: the retriever found nothing to answer from")
        return self
