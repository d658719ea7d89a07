"""Finds the model that an adapter was trained on."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ...common.errors import VlmeshError
from ..files.location import Location
from . import WEIGHTS_FILE, Adapter, holds_adapter
from .config import CONFIG_FILE

_PACKED_BY_UNSLOTH = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit")


def _base_name(adapter: Adapter) -> str:
    """A relative path starts at the working directory, as in peft, or else at the adapter's own folder."""
    name, folder = adapter.config.base_model_name_or_path, adapter.location.folder
    is_beside = name and not Path(name).expanduser().exists() and (folder / name).exists()
    return str((folder / name).resolve()) if is_beside else name


def names_another_base(adapter: Adapter) -> bool:
    """Than its own folder or repository."""
    name, own = _base_name(adapter), adapter.location
    return name not in ("", own.name) and Path(name).expanduser().resolve() != own.folder.resolve()


def find_base(adapter: Adapter, revision: str | None, find: Callable[[str, str | None], Location]) -> Location:
    if not (name := _base_name(adapter)):
        raise VlmeshError(f"{adapter.name} is an adapter that names no base model. {_advice(adapter)}")
    # Unsloth wrote its own name there, which is no revision.
    revision = revision or (None if adapter.config.revision == "unsloth" else adapter.config.revision)
    with blaming_base(adapter, name):
        base = find(name, revision)
        if holds_adapter(base):
            raise VlmeshError("it holds an adapter itself, and adapters are not stacked")
    return base


@contextlib.contextmanager
def blaming_base(adapter: Adapter, base: str) -> Iterator[None]:
    """The user named only the adapter, so an error must say whose base it is about."""
    try:
        yield
    except VlmeshError as error:
        error.args = (f"{adapter.name} is an adapter for {base}: {str(error).rstrip('.')}. {_advice(adapter)}",)
        raise


def _advice(adapter: Adapter) -> str:
    own, packed = adapter.location, _PACKED_BY_UNSLOTH.fullmatch(adapter.config.base_model_name_or_path)
    original = f" such as {packed[1]}" if packed else ""
    merged = ". If the weights beside it have it merged, serve a copy without the adapter's files"
    return (
        f"To choose its base, set base_model_name_or_path in its {CONFIG_FILE} to a folder or a hub id{original}, "
        f"or run `vlmesh serve BASE --enable-lora --lora-modules NAME={own.name}`"
    ) + merged * any(name != WEIGHTS_FILE for name in own.files(".safetensors"))
