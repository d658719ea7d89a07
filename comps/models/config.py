"""Reads a checkpoint's JSON files, with errors that name the file and the key."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..common.errors import VlmeshError

Json = dict[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)
NoOpValues = dict[str, tuple[object, ...]]
"""For each key, the values besides null with which it changes nothing."""


def read_json(path: Path) -> Json:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json accepts byte-order marks
    except FileNotFoundError:
        raise VlmeshError(f"the checkpoint has no {path.name} (looked in {path.parent})") from None
    except (OSError, ValueError) as error:
        raise VlmeshError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise VlmeshError(f"{path} does not hold a JSON object")
    return value


def sections_of(config: Json) -> list[Json]:
    """config.json, and the part of it that describes the decoder."""
    return [config, *(config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict))]


def parse(schema: type[Schema], values: object, where: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise VlmeshError(f"{where}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def refuse_unsupported(values: Json, no_op_values: NoOpValues, where: str, advice: str = "") -> None:
    """For the settings that would change a checkpoint's answers, and that we cannot follow."""
    for key, allowed in no_op_values.items():
        if (value := values.get(key)) is not None and value not in allowed:
            shown = json.dumps(value)[:80]
            raise VlmeshError(f"{where}: {key} = {shown} is not supported" + (advice and f"; {advice}"))
