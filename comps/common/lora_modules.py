"""The values of --lora-modules, in all the forms that vLLM takes."""

import json
import os
import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

_FORMS = 'expected NAME=PATH, or JSON such as {"name": "sql", "path": "./sql-lora"}'
_VLLM_KEYS = {"name", "path", "base_model_name"}
_BEFORE_A_NAME = re.compile(r"[\s,]+(?=[^\s,=]+=)")
_MAX_NAME_LENGTH = 256


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _entries(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, str) and _is_json(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(_FORMS) from None
    if isinstance(value, str):
        name, _, path = value.partition("=")
        yield name, path
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _entries(item)
    elif not isinstance(value, dict):
        raise ValueError(_FORMS)
    elif not value.keys() & _VLLM_KEYS:
        yield from value.items()
    elif unknown := value.keys() - _VLLM_KEYS:
        raise ValueError(f"an adapter has the keys name, path and base_model_name, and not {min(unknown)}")
    else:
        yield value.get("name"), value.get("path")


def _paths_by_name(value: object) -> dict[str, str]:
    if isinstance(value, str) and not _is_json(value):  # a variable holds all of them
        value = _BEFORE_A_NAME.split(value.strip())
    paths: dict[str, str] = {}
    for name, path in _entries(value):
        if not (name and path and isinstance(name, str) and isinstance(path, str | os.PathLike)):
            raise ValueError(_FORMS)
        if name != name.strip() or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
            raise ValueError(f"a name is at most {_MAX_NAME_LENGTH} printable characters, with no space at an end")
        if name in paths:
            raise ValueError(f"two adapters are named {name}")
        paths[name] = os.path.expanduser(path)  # a shell leaves the ~ of NAME=~/x as it is
    return paths


def as_entries(paths: dict[str, str]) -> list[dict[str, str]]:
    """The form that can hold any name."""
    return [{"name": name, "path": path} for name, path in paths.items()]


LoraModules = Annotated[dict[str, str], BeforeValidator(_paths_by_name), PlainSerializer(as_entries)]
