"""The bodies of OPEA's /v1/lvm, and the chat that each stands for."""

import string
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .body import Body
from .schemas import ChatBody

DEFAULT_NEW_TOKENS = 512

_WITH_IMAGE = "This transcript goes with the image: {context}\n\n{question}"
_WITHOUT_IMAGE = "A search of the knowledge base found this: {context}\n\n{question}"
_SAMPLING = {"top_k", "top_p", "typical_p", "temperature"} | {
    f"{kind}_penalty" for kind in ("repetition", "frequency", "presence")
}

Images = Annotated[
    list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[str])
]


def _check_pattern(pattern: str) -> str:
    """Allows the two plain fields only, since str.format would also follow attributes and pad to any width."""
    fields = [field for _, *field in string.Formatter().parse(pattern) if field[0] is not None]
    if any(field not in (["context", "", None], ["question", "", None]) for field in fields):
        raise ValueError("it may hold only {context} and {question}; write any other brace twice")
    if ["question", "", None] not in fields or len(fields) > 8:
        raise ValueError("it needs {question}, and may have 8 fields at most")
    return pattern


class Retrieved(Body):
    b64_img_str: Images = Field([])
    transcript_for_inference: str
    video_id: Any = None
    source_video: Any = None
    time_of_frame_ms: Any = None


class LvmBody(Body):
    """An LVMDoc has `image` and `prompt`. An LVMSearchedMultimodalDoc has `initial_query` and `metadata`."""

    image: Images = Field([], description="Bare base64, or a list of such. An empty string means no image.")
    prompt: str | None = None
    initial_query: str | None = None
    metadata: Annotated[list[Retrieved], BeforeValidator(lambda v: v[:1] if isinstance(v, list) else v)] = Field(
        [], description="What a retriever found. The first item is used."
    )
    chat_template: Annotated[str, AfterValidator(_check_pattern)] | None = Field(
        None, description="For a retriever's output: a pattern with {context} and {question}."
    )
    max_new_tokens: int | None = Field(None, ge=1, description=f"Default: {DEFAULT_NEW_TOKENS}.")
    max_tokens: int | None = Field(None, ge=1, description="If both limits are given, the smaller one holds.")
    top_k: int = 10
    top_p: float = 0.95
    typical_p: float = 0.95
    temperature: float = 0.01
    repetition_penalty: float = 1.03
    frequency_penalty: float = 0
    presence_penalty: float = 0
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _pick_shape(cls, values: Any) -> Any:
        """The orchestrator mixes its own parameters and all earlier services' outputs into the body."""
        if not isinstance(values, dict):
            return values
        if values.get("video_url") is not None:
            raise ValueError("video (LVMVideoDoc) is not served yet; send frames as a list in image")
        unused = ("metadata", "chat_template") if values.get("initial_query") is None else ("image", "prompt")
        return {
            key: value for key, value in values.items() if key not in unused and (key, value) != ("chat_template", "")
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.initial_query is None and self.prompt is None:
            raise ValueError("give image and prompt, or a retriever's initial_query and metadata")
        if self.initial_query is not None and not self.metadata:
            raise ValueError("metadata is empty: the retriever found nothing to answer from")
        return self

    @property
    def images(self) -> dict[str, str]:
        """By their place in the body."""
        name, images = (
            ("metadata[0].b64_img_str", self.metadata[0].b64_img_str) if self.metadata else ("image", self.image)
        )
        return {f"{name}[{index}]" if len(images) > 1 else name: image for index, image in enumerate(images) if image}

    @property
    def source(self) -> dict[str, Any] | None:
        """What the answer rests on, for the application to show."""
        return self.metadata[0].model_dump(exclude={"b64_img_str"}) if self.metadata else None

    def as_chat(self) -> ChatBody:
        """Raises ValidationError for a sampling parameter that is out of range."""
        # No base64 has a colon, so whatever has one is a URL.
        urls = [image if ":" in image[:6] else f"data:;base64,{image}" for image in self.images.values()]
        parts = [{"type": "image_url", "image_url": url} for url in urls] + [{"type": "text", "text": self._text()}]
        limit = min(filter(None, (self.max_new_tokens, self.max_tokens)), default=DEFAULT_NEW_TOKENS)
        chat = {"messages": [{"role": "user", "content": parts}], "max_tokens": limit, "stream": self.stream}
        return ChatBody.model_validate(chat | self.model_dump(include=_SAMPLING))

    def _text(self) -> str:
        if not self.metadata:
            return self.prompt or ""
        pattern = self.chat_template or (_WITH_IMAGE if self.images else _WITHOUT_IMAGE)
        return pattern.format(context=self.metadata[0].transcript_for_inference, question=self.initial_query)
