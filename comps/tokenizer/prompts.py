"""From a chat to token ids and image spans."""

from collections.abc import Iterable
from typing import Any

from ..common.errors import BadInputError
from ..models.chat_format import ChatFormat
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..models.open_codec import open_codec
from ..models.tokenizer_files import check_tokenizer_files
from ..v1 import tokenizer_pb2 as pb
from ..v1.sequence_pb2 import ImageSpan, TileLayout
from .template import ChatTemplate, find_template


class Prompts:
    def __init__(self, checkpoint: Checkpoint, model: Model, chat_template: str | None = None) -> None:
        files = check_tokenizer_files(checkpoint, model)
        self.codec = open_codec(files, model)
        self._vision = model.vision
        self._template: ChatFormat | ChatTemplate | None = model.chat_format
        if chat_template or not model.chat_format:
            source = find_template(checkpoint, chat_template)
            self._template = None if source is None else ChatTemplate(source, files.names)
        self._adds_bos = isinstance(self._template, ChatFormat)  # a Jinja template writes its own
        pieces, strip_leading_space = self.codec.pieces()
        stops = (*(model.chat_format.stop_tokens if model.chat_format else ()), files.names.get("eos_token", ""))
        stop_ids = [token_id for token_id in dict.fromkeys(map(self.codec.token_id, stops)) if token_id is not None]
        self.vocabulary = pb.Vocabulary(pieces=pieces, strip_leading_space=strip_leading_space, stop_token_ids=stop_ids)

    def render(self, request: pb.RenderRequest) -> pb.RenderResponse:
        if self._template is None:
            raise BadInputError("this model has no chat template; use /v1/completions, or serve with --chat-template")
        layouts = [part.image for message in request.messages for part in message.parts if part.HasField("image")]
        messages = [
            {"role": self.codec.control.shield(m.role), "content": self._content(m.parts)} for m in request.messages
        ]
        text = self._template.render(messages, request.add_generation_prompt)
        if not layouts:
            return pb.RenderResponse(token_ids=self.codec.encode(text, self._adds_bos))
        if self._vision is None:
            raise BadInputError("this model takes no images")
        first, *rest = text.split(self._vision.marker)
        if len(rest) != len(layouts):
            raise BadInputError(f"the model's chat template placed {len(rest)} of the {len(layouts)} images")
        text = first + "".join(self._vision.expand(layout) + after for layout, after in zip(layouts, rest, strict=True))
        token_ids = self.codec.encode(text, self._adds_bos)
        placeholder = self.codec.token_id(self._vision.placeholder)
        positions = [position for position, token_id in enumerate(token_ids) if token_id == placeholder]
        return pb.RenderResponse(token_ids=token_ids, images=_spans(positions, layouts))

    def _content(self, parts: Iterable[pb.Part]) -> str | list[dict[str, Any]]:
        """A vision model's template takes a list of parts; a text model's takes one string."""
        shield = self.codec.control.shield
        if self._vision is None:
            return shield("\n".join(part.text for part in parts))
        return [
            {"type": "image"} if part.HasField("image") else {"type": "text", "text": shield(part.text)}
            for part in parts or [pb.Part(text="")]
        ]


def _spans(positions: list[int], layouts: list[TileLayout]) -> list[ImageSpan]:
    """Deals the placeholders' positions out to the images, as runs."""
    if len(positions) != sum(layout.num_tokens for layout in layouts):
        raise BadInputError("the images' layouts do not match the placeholders of the prompt")
    spans, taken = [], 0
    for layout in layouts:
        span = ImageSpan()
        for position in positions[taken : taken + layout.num_tokens]:
            if span.runs and span.runs[-1].start + span.runs[-1].length == position:
                span.runs[-1].length += 1
            else:
                span.runs.add(start=position, length=1)
        spans.append(span)
        taken += layout.num_tokens
    return spans
