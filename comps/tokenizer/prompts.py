"""From a chat to token ids and image spans."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..common.errors import BadInputError
from ..models.chat_format import ChatFormat
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..models.open_codec import open_codec
from ..models.tokenizer_files import check_tokenizer_files
from ..v1 import tokenizer_pb2 as pb
from ..v1.sequence_pb2 import ImageSpan
from . import tools
from .template import ChatTemplate, find_template, find_tool_template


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
        self._tool_template = self._template if isinstance(self._template, ChatTemplate) else None
        if self._tool_template and not chat_template and (source := find_tool_template(checkpoint)):
            self._tool_template = ChatTemplate(source, files.names)
        self._tool_format = tools.detect_format(self._tool_template) if self._tool_template else None
        self._one_placeholder = bool(model.decoder.cross_layers)
        pieces, strip_leading_space = self.codec.pieces()
        stops = (*(model.chat_format.stop_tokens if model.chat_format else ()), files.names.get("eos_token", ""))
        stop_ids = [token_id for token_id in dict.fromkeys(map(self.codec.token_id, stops)) if token_id is not None]
        self.vocabulary = pb.Vocabulary(
            pieces=pieces,
            strip_leading_space=strip_leading_space,
            stop_token_ids=stop_ids,
            stop_strings=model.stop_strings,
            control_tokens={i: self.codec.decode([i]) for i, piece in enumerate(pieces) if not piece},
            tool_format=self._tool_format,
        )

    def render(self, request: pb.RenderRequest) -> pb.RenderResponse:
        layouts = [part.image for message in request.messages for part in message.parts if part.HasField("image")]
        text = self._text(request, len(layouts))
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
        counts = [1 if self._one_placeholder else layout.num_tokens for layout in layouts]
        return pb.RenderResponse(token_ids=token_ids, images=_spans(positions, counts))

    def _text(self, request: pb.RenderRequest, num_images: int) -> str:
        if self._template is None:
            raise BadInputError("this model has no chat template; use /v1/completions, or serve with --chat-template")
        turns: Iterable[pb.ChatMessage] = request.messages
        if request.tools or any(message.tool_calls for message in request.messages):
            if self._tool_template and self._tool_format:
                text = self._text_with_tools(request, self._tool_template, self._tool_format)
                # Llama 3.2's template drops the images of the turn into which it writes the tools.
                if self._vision is None or text.count(self._vision.marker) == num_images:
                    return text
            turns = tools.in_plain_words(request, self._tool_format)
        messages = [{"role": self.codec.control.shield(m.role), "content": self._content(m.parts)} for m in turns]
        return self._template.render(messages, request.add_generation_prompt)

    def _text_with_tools(self, request: pb.RenderRequest, template: ChatTemplate, tool_format: pb.ToolFormat) -> str:
        """The parts of templates that deal with tools expect a turn's text as one string."""
        shield, messages = self.codec.control.shield, []
        for message in request.messages:
            fields = {"role": message.role, "content": "\n".join(part.text for part in message.parts)}
            messages.append(tools.shielded(fields | tools.call_fields(message, tool_format), shield))
            if any(part.HasField("image") for part in message.parts):
                messages[-1]["content"] = self._content(message.parts)
        offered = tools.shielded(tools.read_tools(request), shield)
        return template.render(messages, request.add_generation_prompt, offered or None)

    def _content(self, parts: Sequence[pb.Part]) -> str | list[dict[str, Any]]:
        """A vision model's template takes a list of parts; a text model's takes one string."""
        shield = self.codec.control.shield
        if self._vision is None:
            return shield("\n".join(part.text for part in parts))
        if self._vision.text_turns_as_strings and not any(part.HasField("image") for part in parts):
            return shield("".join(part.text for part in parts))
        return [
            {"type": "image"} if part.HasField("image") else {"type": "text", "text": shield(part.text)}
            for part in parts or [pb.Part(text="")]
        ]


def _spans(positions: list[int], counts: list[int]) -> list[ImageSpan]:
    """Deals the placeholders' positions out to the images, as runs."""
    if len(positions) != sum(counts):
        raise BadInputError("the images' layouts do not match the placeholders of the prompt")
    spans, taken = [], 0
    for count in counts:
        span = ImageSpan()
        for position in positions[taken : taken + count]:
            if span.runs and span.runs[-1].start + span.runs[-1].length == position:
                span.runs[-1].length += 1
            else:
                span.runs.add(start=position, length=1)
        spans.append(span)
        taken += count
    return spans
