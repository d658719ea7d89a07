"""A checkpoint's Jinja chat template, run in a sandbox."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common.errors import BadInputError, VlmeshError
from ..models.checkpoint import Checkpoint
from ..models.control import ControlTokens


class _GenerationTag(jinja2.ext.Extension):
    """Templates may mark the assistant's text for training with {% generation %}. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own interface)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise VlmeshError(f"cannot read the chat template {path}: {error}") from None


def find_template(checkpoint: Checkpoint, override: str | None) -> str | None:
    if override:
        return _read(Path(override)) if os.path.isfile(override) else override
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return _read(path)
    for name in ("chat_template.json", "tokenizer_config.json"):
        source = checkpoint.optional_json(name).get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry.get("name") == "default"), None)
        if source:
            return str(source)
    return None


def find_tool_template(checkpoint: Checkpoint) -> str | None:
    """Some checkpoints have a second template, for chats with tools."""
    if (path := checkpoint.folder / "additional_chat_templates" / "tool_use.jinja").exists():
        return _read(path)
    listed = checkpoint.optional_json("tokenizer_config.json").get("chat_template")
    entries = listed if isinstance(listed, list) else []
    return next((str(entry["template"]) for entry in entries if entry.get("name") == "tool_use"), None)


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        # Jinja's own tojson escapes for HTML.
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals.update(
            variables, raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern)
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise VlmeshError(f"the chat template has an error in line {error.lineno}: {error.message}") from None

    def render(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, tools: list[Any] | None = None
    ) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=add_generation_prompt, tools=tools)
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            reason = ControlTokens.unshield(str(error))
            raise BadInputError(f"the model's chat template refused the messages: {reason}") from None
