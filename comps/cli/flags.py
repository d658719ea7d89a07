"""Reads a command's settings from its flags and variables, and words the mistakes in them."""

import argparse
import difflib
import json
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import AliasChoices, ByteSize, ValidationError
from pydantic_settings import CliSettingsSource

from ..common.errors import UsageError, VlmeshError
from ..common.masking import mask_url, mask_urls
from ..common.settings import Settings, variables
from . import vllm_flags
from .config_file import read_config
from .help_groups import groups

S = TypeVar("S", bound=Settings)

_METAVARS = {"ByteSize": "SIZE", "int": "N", "float": "N", "Path": "PATH"}
_ADAPTERS = "lora_modules"
_SECRET_NAMES = ("url", "token", "key", "password", "secret", "env", "endpoint")


def flag(name: str) -> str:
    """A field has a trailing underscore where its name is taken."""
    return "--" + name.rstrip("_").replace("_", "-")


def variable(name: str) -> str:
    return f"VLMESH_{name.rstrip('_').upper()}"


def as_variables(values: Mapping[str, object]) -> dict[str, str]:
    """Settings by their fields' names, for a child's environment."""
    return {variable(k): json.dumps(v) if isinstance(v, list) else str(v) for k, v in values.items()}


def _is_repeated(kind: type[Settings], name: str) -> bool:
    annotation = kind.model_fields[name].annotation
    return name == _ADAPTERS or list in map(typing.get_origin, (annotation, *typing.get_args(annotation)))


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def as_typed(kind: type[Settings], options: Mapping[str, object], what: str) -> dict[str, Any]:
    """The keys of a file, or keyword arguments, as if they were flags. `what` names them in an error."""
    given: dict[str, Any] = {}
    for key, value in options.items():
        name = key.lstrip("-").replace("-", "_")
        if name.startswith("no_") and name[3:] in kind.model_fields and str(value).lower() in ("true", "false"):
            name, value = name[3:], str(value).lower() == "false"
        if name not in kind.model_fields:
            known = [field if "_" in key else flag(field).removeprefix("--") for field in kind.model_fields]
            raise no_such(what, key, known)
        if isinstance(value, list | tuple):
            given[name] = list(map(_as_text, value)) if _is_repeated(kind, name) else ",".join(map(str, value))
        elif value is not None:
            given[name] = _as_text(value)
    return given


def with_config(kind: type[Settings], given: dict[str, Any]) -> dict[str, Any]:
    """Adds what the file of --config holds and the flags do not."""
    if "config" not in kind.model_fields or not (path := given.get("config") or variables().get("vlmesh_config")):
        return given
    saved = as_typed(kind, read_config(Path(path)), f"key in {path}")
    if "config" in saved:
        raise VlmeshError(f"{path} names another config; put all flags in one file")
    return saved | given


def read_settings(kind: type[S], given: dict[str, Any]) -> S:
    """Flags win over variables, and those over defaults."""
    try:
        return kind(**vllm_flags.in_our_words(given))
    except ValidationError as error:
        first = error.errors()[0]
        message = mask_urls(first["msg"]).removeprefix("Value error, ").replace("Input should", "it should")
        if not first["loc"]:
            raise VlmeshError(message) from None
        name = str(first["loc"][0])
        value = "" if name.endswith(_SECRET_NAMES) else f" {_shown(first['input'])}"
        raise VlmeshError(f"{flag(name) if name in given else _variable_read(kind, name)}{value}: {message}") from None


def _variable_read(kind: type[Settings], name: str) -> str:
    alias = kind.model_fields[name].validation_alias
    choices = map(str, alias.choices if isinstance(alias, AliasChoices) else [])
    return next((choice for choice in choices if choice.lower() in variables()), variable(name))


def _shown(value: object) -> str:
    """A URL may be given to any flag by mistake."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return mask_url(text) if "://" in text or re.search(r":[^@]*@", text) else text


def no_such(what: str, name: str, known: Sequence[str]) -> UsageError:
    if advice := vllm_flags.INSTEAD.get(name) or vllm_flags.INSTEAD.get(flag(name)):
        return UsageError(f"No such {what}: {name} ({advice})")
    close = difflib.get_close_matches(name, known)
    return UsageError(f"No such {what}: {_shown(name)}" + (f" (did you mean {' or '.join(close)}?)" if close else ""))


class Parser(argparse.ArgumentParser):
    """One command's flags. The field named by `shorthand` may also be given as an argument.

    pydantic-settings declares the flags, but their values go to the settings as they were typed. Its own reading
    would split or join a repeated flag at commas, and take the word null for no value.
    """

    def __init__(
        self, command: str, text: str, kind: type[Settings], shorthand: str | None, operands: Mapping[str, str]
    ) -> None:
        usage = [f"vlmesh {command}", *map(str.upper, operands), *([f"[{shorthand.upper()}]"] if shorthand else [])]
        super().__init__(usage=f"{' '.join(usage)} [FLAGS]", description=text, add_help=False)
        self._kind, self._shorthand, self._operands = kind, shorthand, operands
        self._takes_value = {"--help": False, "-h": False}
        self._declared: dict[str, dict[str, Any]] = {}
        for name, about in operands.items():
            self.add_argument(name, metavar=name.upper(), help=about)
        if shorthand:
            self.add_argument("argument", nargs="?", metavar=shorthand.upper(), help=f"The same as {flag(shorthand)}.")
        CliSettingsSource(
            kind,
            root_parser=self,
            add_argument_method=Parser._declare,
            cli_implicit_flags=True,
            cli_hide_none_type=True,
        )
        self.add_argument("--help", "-h", action="help", help="Show this text.")
        for heading, names in groups(kind).items():
            group = self.add_argument_group(heading)
            for name in names:
                self._add_flag(group, name, self._declared[name])

    def given(self, words: Sequence[str]) -> dict[str, Any]:
        """By the names of their fields, and unchecked."""
        return vars(self.parse_args(self._with_values_attached(words)))

    def read(self, words: Sequence[str]) -> tuple[Settings, list[str]]:
        """The settings, and the operands' values."""
        given = self.given(words)
        operands = [given.pop(name) for name in self._operands]
        if (name := self._shorthand) and (value := given.pop("argument")) and given.setdefault(name, value) != value:
            raise VlmeshError(f"two values were given: {_shown(value)} and {flag(name)} {_shown(given[name])}")
        return read_settings(self._kind, with_config(self._kind, given)), operands

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def _declare(self, *names: str, **options: Any) -> None:
        self._declared[names[-1].removeprefix("--")] = options  # any names before it are the field's variables

    def _add_flag(self, group: argparse._ArgumentGroup, name: str, options: dict[str, Any]) -> None:
        field = self._kind.model_fields[name]
        text = field.description or ""
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        else:
            options["action"] = "append" if _is_repeated(self._kind, name) else "store"
            if name == _ADAPTERS:
                options["metavar"] = "NAME=PATH ..."
            elif not re.fullmatch(r"\{.*\}", options["metavar"]):  # which lists the choices
                options["metavar"] = next((v for k, v in _METAVARS.items() if k in options["metavar"]), "TEXT")
            if field.default not in (None, "", [], {}):
                shown = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
                text += f" Default: {shown}."
        options.update(dest=name, help=text.replace("%", "%%"))
        actions = [group.add_argument(*filter(None, [flag(name), vllm_flags.SHORT.get(flag(name))]), **options)]
        if options["action"] == "store_true":  # so that a flag can undo a line of --config
            hidden: dict[str, Any] = {"action": "store_false", "help": argparse.SUPPRESS}
            actions.append(group.add_argument(flag(f"no_{name}"), **options | hidden))
        self._takes_value |= {word: action.nargs != 0 for action in actions for word in action.option_strings}

    def _with_values_attached(self, words: Sequence[str]) -> list[str]:
        """argparse would refuse a value that starts with a dash, as a key may, and show a mistyped flag's value."""
        rest = iter(words)
        attached: list[str] = []
        objects: dict[str, dict[str, object]] = {}
        has_model = has_names = has_adapters = False
        for word in rest:
            if word == "--":
                return attached + ([word, *last] if (last := list(rest)) else [])
            if has_adapters and not word.startswith("-") and (has_model or "=" in word or word.startswith("{")):
                attached.append(f"{flag(_ADAPTERS)}={word}")
                continue
            if word == "-" or not word.startswith("-"):
                attached.append(f"--served-model-name={word}" if has_model and has_names else word)
                has_model, has_names = True, has_model and has_names
                continue
            spelled, equals, text = word.partition("=")
            name, key = self._known(spelled)
            value = text if equals else next(rest, None) if self._takes_value[name] else None
            if key and value is not None:  # as in --limit-mm-per-prompt.image 4
                objects.setdefault(name, {})[key] = int(value) if value.isdecimal() else value
                value = json.dumps(objects[name])
            attached.append(name if value is None else f"{name}={value}")
            has_model = has_model or name in ("--model", "--config")
            has_names = name == "--served-model-name" and _is_repeated(self._kind, "served_model_name")
            has_adapters = name == flag(_ADAPTERS)
        return attached

    def _known(self, spelled: str) -> tuple[str, str]:
        """The flag, which may be written with underscores, and the key after its dot."""
        name, _, key = spelled.partition(".")
        if (dashed := name.replace("_", "-")) in self._takes_value:
            return dashed, key
        is_whole = name.startswith("--") or name in (*vllm_flags.INSTEAD, *vllm_flags.SHORT.values())
        raise no_such("option", name if is_whole else name[:2], list(self._takes_value))
