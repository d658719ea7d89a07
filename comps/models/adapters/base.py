"""Finds the model that an adapter was trained on."""

from collections.abc import Callable
from pathlib import Path

from ...common.errors import VlmeshError
from ..files.location import Location
from . import Adapter, holds_adapter
from .config import CONFIG_FILE


def find_base(adapter: Adapter, revision: str | None, find: Callable[[str, str | None], Location]) -> Location:
    """A relative path starts at the working directory, as in peft, or else at the adapter's own folder."""
    name, folder = adapter.config.base_model_name_or_path, adapter.location.folder
    advice = (
        f"Set base_model_name_or_path in its {CONFIG_FILE} to a folder or a hub id, or give the base yourself, by "
        f"`vlmesh serve BASE --enable-lora --lora-modules NAME={adapter.location.name}`"
    )
    if not name:
        raise VlmeshError(f"{adapter.name} is an adapter that names no base model. {advice}")
    if not Path(name).expanduser().exists() and (folder / name).exists():
        name = str((folder / name).resolve())
    try:
        base = find(name, revision or adapter.config.revision)
        if holds_adapter(base):
            raise VlmeshError("it holds an adapter itself, and adapters are not stacked")
    except VlmeshError as error:
        raise VlmeshError(f"{adapter.name} is an adapter for {name}: {error}. {advice}") from None
    return base
