"""The checksums of all stored bytes, on which the keys rest. They are computed again after any change to a file."""

import hashlib
import os
import time
import zlib
from pathlib import Path

import numpy as np

from ... import __version__
from ...common import host
from ...common.errors import RestartError
from ...layers.native.packing import Matrices
from ..weights import StageWeights
from .folder import Folder

# These move a file's ctime with every change, and no program can set it back. On others, such as NFS or FUSE, that is
# not sure, so every load reads its part of the checkpoint.
_TRACK_CHANGES = {"ext4", "xfs", "btrfs", "f2fs"}
_TICK_S, _COARSE_TICK_S = 0.05, 2.0

Stamp = tuple[int, ...]


def _checksum_of_code(package: Path) -> int:
    """Of the Python that reads, rounds and packs weights. Between releases it changes and the version does not."""
    folders = ("kernels", "layers/native", "llm_stage/rounding", "llm_stage/weights", "models/tensors")
    paths = (path for folder in folders for path in sorted((package / folder).rglob("*.py")))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


_RECIPE = __version__, _checksum_of_code(Path(__file__).parents[2])  # at import, since an upgrade may replace the files


def key_of(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class Sources:
    """The files of one load, as they were when it began."""

    def __init__(self, weights: StageWeights, folder: Folder, num_threads: int) -> None:
        self._parts = parts = weights.parts
        self._stamps = {path: _stamp(path) for path in {path for part in parts.values() for path in part.paths}}
        keys = {name: key_of(part.stored, [self._stamps[path] for path in part.paths]) for name, part in parts.items()}
        self.checksums: dict[str, int] = {}
        """Those of `StageWeights.checksums`. Only the parts whose files may have changed are read for them."""

        for name, key in keys.items():
            if folder.read(f"sum.{name}", key, stored := np.zeros(4, np.uint8)):
                self.checksums[name] = int.from_bytes(stored.data, "little")
        if missing := [name for name in parts if name not in self.checksums]:
            tracked = {path: _expose_changes(path) for path in {path for name in missing for path in parts[name].paths}}
            self.checksums |= weights.checksums(num_threads, missing)
            self.check()
            for name in missing:
                if all(tracked[path] for path in parts[name].paths):
                    folder.write(f"sum.{name}", keys[name], np.array([self.checksums[name]], "<u4").view(np.uint8))

    def key(self, name: str, matrices: Matrices) -> bytes:
        """Covers all that decides the packed bytes: what is stored, which of it is taken, and what is made of that."""
        part = name if name in self._parts else f"{name}.weight"
        return key_of(_RECIPE, self.checksums[part], self._parts[part].slices, matrices.layout)

    def check(self) -> None:
        """Raises unless all that has been read so far is what the checksums are of."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise RestartError(f"{path} changed while it was being loaded")


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _expose_changes(path: Path) -> bool:
    """Sees to it that the next change to a file moves its stamp. Returns whether its file system promises that.

    A write through a mapping moves it only if the page is clean, and no write does within the same tick of the clock.
    """
    try:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            changed_ns = os.fstat(file.fileno()).st_ctime_ns
    except OSError:
        return False
    tick_s = _TICK_S if changed_ns % 10**9 else _COARSE_TICK_S
    time.sleep(min(max(changed_ns / 1e9 + tick_s - time.time(), 0), tick_s))
    return host.file_system(path) in _TRACK_CHANGES
