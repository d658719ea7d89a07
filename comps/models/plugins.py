"""Families that other packages add. An entry point's name is the `model_type` that it reads."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import EntryPoint, entry_points

from ..common.errors import VlmeshError, one_line
from .checkpoint import Checkpoint
from .config import Json
from .family import Model
from .validation import check_model

GROUP = "vlmesh.models"

Family = Callable[[Checkpoint, Json], Model]
"""From a checkpoint and the content of its config.json."""


def plugin_types() -> set[str]:
    return set(entry_points(group=GROUP).names)


def find_plugin(model_type: str) -> Family | None:
    """Only this type's plug-in is ever imported, so a broken one harms no other model."""
    entry = find_entry(GROUP, model_type, "read model type")
    return partial(_read, entry) if entry else None


def find_entry(group: str, name: str, purpose: str) -> EntryPoint | None:
    found = list(entry_points(group=group, name=name))
    if len(found) > 1:
        claims = " and ".join(sorted(map(_describe, found)))
        raise VlmeshError(f"the plug-ins {claims} both {purpose} {name!r}; uninstall one")
    return found[0] if found else None


@contextlib.contextmanager
def blaming(entry: EntryPoint) -> Iterator[None]:
    try:
        yield
    except VlmeshError:
        raise
    except (Exception, SystemExit) as error:  # it is another package's code
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise VlmeshError(f"the plug-in {_describe(entry)} failed: {reason}") from error


def _describe(entry: EntryPoint) -> str:
    return f"{entry.value} of {entry.dist.name}" if entry.dist else entry.value


def _read(entry: EntryPoint, checkpoint: Checkpoint, config: Json) -> Model:
    with blaming(entry):
        model = entry.load()(checkpoint, config)
        if not isinstance(model, Model):
            raise TypeError(f"it returned a {type(model).__name__}, where a Model was due")
        check_model(model)
        return model
