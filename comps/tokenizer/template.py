"""A checkpoint's Jinja chat template, run in a sandbox."""

import copy
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from ..common.errors import BadInputError, VlmeshError
from ..models.checkpoint import Checkpoint
from ..models.config import parse
from ..models.control import ControlTokens, restore_breaks


class _GenerationTag(jinja2.ext.Extension):
    """Templates may mark the assistant's text for training with {% generation %}. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own interface)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class RefusalError(BadInputError):
    """The template's author has ruled out such a chat."""


def _refused(reason: object) -> str:
    return f"the model's chat template refused the messages: {ControlTokens.unescape(str(reason))}"


def _refuse(message: str) -> NoReturn:
    raise RefusalError(_refused(message))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return restore_breaks(json.dumps(value, ensure_ascii=ensure_ascii, **options))


def _to_string(value: Any) -> str:
    """A list or a dict prints the `repr` of its strings."""
    return restore_breaks(str(value)) if isinstance(value, list | dict) else str(value)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise VlmeshError(f"cannot read the chat template {path}: {error}") from None


def find_templates(checkpoint: Checkpoint, override: str | None, has_processor: bool) -> dict[str, str]:
    """By name: "default", and in some checkpoints "tool_use", for chats with tools.

    A vision model gets what transformers' processor takes, and a text model what its tokenizer does. Where that finds
    none, the other's will do.
    """
    if override:
        return {"default": _read(Path(override)) if os.path.isfile(override) else override}
    readers = (_of_processor, _of_tokenizer) if has_processor else (_of_tokenizer, _of_processor)
    return next(filter(None, (read(part) for read in readers for part in checkpoint.parts)), {})


def _of_processor(checkpoint: Checkpoint) -> dict[str, str]:
    found = _listed(checkpoint, "processor_config.json") or _listed(checkpoint, "chat_template.json")
    return {"default": found["default"]} if "default" in found else _main(checkpoint) or _named(checkpoint, "default")


def _of_tokenizer(checkpoint: Checkpoint) -> dict[str, str]:
    return _main(checkpoint) | _named(checkpoint, "default", "tool_use") or _listed(checkpoint, "tokenizer_config.json")


def _main(checkpoint: Checkpoint) -> dict[str, str]:
    path = checkpoint.path("chat_template.jinja")
    return {"default": _read(path)} if path.exists() else {}


def _named(checkpoint: Checkpoint, *names: str) -> dict[str, str]:
    files = {name: f"additional_chat_templates/{name}.jinja" for name in names}
    return {name: _read(checkpoint.fetch(file)) for name, file in files.items() if checkpoint.has(file)}


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Listing(BaseModel):
    chat_template: str | dict[str, str] | list[_NamedTemplate] | None = None


def _listed(checkpoint: Checkpoint, file: str) -> dict[str, str]:
    listed = parse(_Listing, checkpoint.optional_json(file), file).chat_template or {}
    if isinstance(listed, list):
        return {entry.name: entry.template for entry in listed}
    return {"default": listed} if isinstance(listed, str) else listed


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=_to_string,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML
        environment.filters["string"] = _to_string
        environment.globals.update(
            variables,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        self.source = source
        self._reserved = {*environment.globals, "messages", "tools", "add_generation_prompt"}
        self._variables: dict[str, Any] = {"documents": None}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise VlmeshError(f"the chat template has an error in line {error.lineno}: {error.message}") from None

    def given(self, variables: dict[str, Any]) -> Self:
        """The template with further variables, whose strings have been escaped."""
        if taken := sorted(variables.keys() & self._reserved):
            raise BadInputError(f"chat_template_kwargs may not set {taken[0]}, which the server gives the template")
        template = copy.copy(self)
        template._variables = self._variables | variables
        return template

    def render(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, tools: list[Any] | None = None
    ) -> str:
        try:
            chat = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": tools}
            return self._template.render(self._variables | chat)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise BadInputError(_refused(error)) from None
