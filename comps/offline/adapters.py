"""vLLM's `lora_request`. A mesh gets its adapters as it starts, so one that it lacks makes it start again."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..cli.local.private import PrivateMesh
from ..common.errors import VlmeshError


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = 0
    """It has no effect."""
    lora_path: str | os.PathLike[str] = ""
    """A folder or a hub name. It may be left out for one of `lora_modules`."""
    base_model_name: str | None = None
    """It has no effect."""

    def __post_init__(self) -> None:
        if not self.lora_name:
            raise ValueError("lora_name is empty")


class _Source(NamedTuple):
    path: str
    files: frozenset[tuple[str, int, int]] = frozenset()
    """Their names, sizes and dates, since training may save to the same folder again."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "_Source":
        """What is no folder may be a hub name."""
        if not os.path.exists(path := os.path.expanduser(path)):
            return cls(path)
        found = {file.name: file.stat() for file in Path(path).glob("adapter_*") if file.exists()}
        return cls(os.path.abspath(path), frozenset((name, s.st_size, s.st_mtime_ns) for name, s in found.items()))


class MeshKeeper:
    """Lends a mesh to any number of threads, and starts it again only while none of them has it."""

    def __init__(self, mesh: PrivateMesh) -> None:
        self._mesh = mesh
        self._sources = {name: _Source.at(path) for name, path in mesh.settings.lora_modules.items()}
        self._is_closed = False
        self._num_users = 0
        self._changed = threading.Condition()

    def close(self) -> None:
        self._is_closed = True
        self._mesh.close()

    @contextlib.contextmanager
    def lend(self, requests: Iterable[LoRARequest | None] = ()) -> Iterator[PrivateMesh]:
        """With these adapters, and all that it had before."""
        wanted: dict[str, _Source] = {}
        for request in (request for request in set(requests) if request and request.lora_path):
            if wanted.setdefault(request.lora_name, source := _Source.at(request.lora_path)).path != source.path:
                raise ValueError(f"two adapters are named {request.lora_name}")
        with self._changed:
            self._changed.wait_for(lambda: self._serves(wanted) or not self._num_users)
            if not (self._is_closed or self._serves(wanted)):
                self._mesh.restart({name: source.path for name, source in (self._sources | wanted).items()})
                self._sources |= wanted  # after a failure, the next call starts it as it was
            if self._is_closed:
                self._mesh.close()  # which another thread may have asked for during the start
                raise VlmeshError("this LLM has been closed")
            self._num_users += 1
        try:
            yield self._mesh
        finally:
            with self._changed:
                self._num_users -= 1
                self._changed.notify_all()

    def _serves(self, wanted: dict[str, _Source]) -> bool:
        return not self._mesh.is_closed and wanted.items() <= self._sources.items()
