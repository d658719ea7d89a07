"""A checkpoint's safetensors files, and each tensor just as they store it."""

import contextlib
import mmap
from collections.abc import Iterable, Iterator, KeysView
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ...common.errors import VlmeshError
from ...common.rpc.tensors import BFLOAT16, Array
from ..checkpoint import Checkpoint
from ..files.checksums import FileVersions
from ..files.header import StoredTensor, read_header

TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
BLOCK_BYTES = 16 << 20


class Shards:
    """Downloads only those that hold the tensors asked for. All that it reads is of the checkpoint's revision."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self._versions = FileVersions(checkpoint.folder / shard for shard in checkpoint.shards())
        checkpoint.check_revision()
        single = checkpoint.weights_file
        self._shard_of = checkpoint.weight_index or dict.fromkeys(self._header(single), single)

    def names(self) -> KeysView[str]:
        """By the index, which takes no download."""
        return self._shard_of.keys()

    def __contains__(self, name: object) -> bool:
        """A shard's header overrules the index."""
        return isinstance(name, str) and name in self._shard_of and name in self._header(self._shard_of[name])

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self:
            raise VlmeshError(f"tensor {name} is missing from {self._checkpoint.name}")
        return self._header(self._shard_of[name])[name]

    def paths(self, names: Iterable[str]) -> list[Path]:
        return [self._checkpoint.fetch(shard) for shard in {self._shard_of[name] for name in names}]

    def read(self, name: str, *index: int | slice) -> Array:
        with self.mapped(name) as tensor:
            return np.array(tensor[index], order="C")

    def stored_bytes(self, name: str) -> Iterator[bytes]:
        """A whole tensor, a block at a time."""
        for start in range(0, len(self[name].span), BLOCK_BYTES):
            with self.mapped(name) as tensor:
                block = tensor.reshape(-1).view(np.uint8)[start : start + BLOCK_BYTES].tobytes()
            yield block

    @contextlib.contextmanager
    def mapped(self, name: str) -> Iterator[Array]:
        """Its pages count as ours for as long as they are mapped.

        safetensors would parse the shard's header for each read, and that may list thousands of experts.
        """
        stored = self[name]
        before = stored.span.start % mmap.ALLOCATIONGRANULARITY
        with self._reading(self._shard_of[name]) as path, path.open("rb", buffering=0) as file:
            size, start = before + len(stored.span), stored.span.start - before
            data = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)  # np.memmap takes longer
            yield np.frombuffer(data, TYPES[stored.dtype], offset=before).reshape(stored.shape)

    def _header(self, shard: str) -> dict[str, StoredTensor]:
        if shard not in self._headers:
            with self._reading(shard) as path:
                header = read_header(path)
                with safe_open(path, framework="numpy"):  # it finds tensors that overlap, too
                    self._headers[shard] = header
        return self._headers[shard]

    @contextlib.contextmanager
    def _reading(self, shard: str) -> Iterator[Path]:
        path = self._checkpoint.fetch(shard)
        try:
            yield path
        except (SafetensorError, OSError, ValueError) as error:
            raise VlmeshError(f"cannot read {path}: {error}") from None
        finally:
            self._versions.check(path)
