"""Finds the model that an adapter was trained on."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ...common.errors import VlmeshError
from ..files.location import Location
from . import Adapter, holds_adapter
from .config import CONFIG_FILE


def find_base(adapter: Adapter, revision: str | None, find: Callable[[str, str | None], Location]) -> Location:
    """A relative path starts at the working directory, as in peft, or else at the adapter's own folder."""
    name, folder = adapter.config.base_model_name_or_path, adapter.location.folder
    if not name:
        raise VlmeshError(f"{adapter.name} is an adapter that names no base model. {_advice(adapter)}")
    if not Path(name).expanduser().exists() and (folder / name).exists():
        name = str((folder / name).resolve())
    with blaming_base(adapter, name):
        base = find(name, revision or adapter.config.revision)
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
    return (
        f"To choose its base, set base_model_name_or_path in its {CONFIG_FILE} to a folder or a hub id, or run "
        f"`vlmesh serve BASE --enable-lora --lora-modules NAME={adapter.location.name}`"
    )
