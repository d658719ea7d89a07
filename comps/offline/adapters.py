"""vLLM's `lora_request`. A mesh gets its adapters as it starts, so one that it lacks makes it start again."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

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


def _located(path: str | os.PathLike[str]) -> str:
    """What is no folder may be a hub name."""
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(path)) else path


class MeshKeeper:
    """Lends a mesh to any number of threads, and starts it again only while none of them has it."""

    def __init__(self, mesh: PrivateMesh) -> None:
        self._mesh = mesh
        self._paths = {name: _located(path) for name, path in mesh.settings.lora_modules.items()}
        self._is_closed = False
        self._num_users = 0
        self._changed = threading.Condition()

    def close(self) -> None:
        self._is_closed = True
        self._mesh.close()

    @contextlib.contextmanager
    def lend(self, requests: Iterable[LoRARequest | None] = ()) -> Iterator[PrivateMesh]:
        """With these adapters, and all that it had before."""
        wanted: dict[str, str] = {}
        for request in filter(None, set(requests)):
            if request.lora_path and wanted.setdefault(request.lora_name, path := _located(request.lora_path)) != path:
                raise ValueError(f"two adapters are named {request.lora_name}")
        with self._changed:
            self._changed.wait_for(lambda: self._serves(wanted) or not self._num_users)
            if not (self._is_closed or self._serves(wanted)):
                self._mesh.restart(self._paths | wanted)
                self._paths |= wanted  # after a failure, the next call starts it as it was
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

    def _serves(self, wanted: dict[str, str]) -> bool:
        return not self._mesh.is_closed and wanted.items() <= self._paths.items()
