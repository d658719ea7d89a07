"""LoRA adapters as peft saves them. One is applied in full or refused; no tensor runtime is needed to tell which."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ...common.errors import RestartError, VlmeshError
from ..config import read_json
from ..family import Model
from ..files.checksums import FileVersions
from ..files.header import StoredTensor, read_header
from ..files.location import Location
from .config import CONFIG_FILE, LoraConfig
from .pairs import Contents, Pair, module_key, sort_tensors
from .placement import Placement, place

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"


class Base(Protocol):
    """What an adapter must know of a `Checkpoint`."""

    @property
    def base(self) -> Location: ...

    @property
    def adapter(self) -> "Adapter | None": ...


@dataclass(frozen=True, eq=False)
class Adapter:
    """Its settings, and where its tensors lie."""

    name: str
    location: Location
    digest: str
    """Of its settings and of every byte of its weights."""

    config: LoraConfig
    contents: Contents
    _versions: FileVersions

    @classmethod
    def open(cls, name: str, path: str, checkpoint: Base, model: Model) -> "Adapter":
        """One that requests choose by name, from a folder or a hub id. It applies to the bare base."""
        with _blaming(name):
            location = Location.find(path, None, ["*config.json", "chat_template.*"], CONFIG_FILE)
        adapter = cls.read(name, location)
        adapter.place(checkpoint, model)
        towers = model.vision.tensor_prefixes if model.vision else ()
        if tower := adapter.trained_pairs(towers):
            raise VlmeshError(
                f"the adapter {name}: it changes the vision tower ({next(iter(tower.values())).module}), which all "
                f"adapters of a mesh share. Serve its folder as the model instead, by `vlmesh serve {path}`"
            )
        if checkpoint.adapter and checkpoint.adapter.trained_pairs(towers):
            raise VlmeshError(
                f"the adapter {name} is for the bare base, but the model {checkpoint.adapter.name} is an adapter "
                "that changes the vision tower. Serve them in two meshes"
            )
        return adapter

    @classmethod
    def read(cls, name: str, location: Location) -> "Adapter":
        """Refuses what no base could take. Its settings are judged before its weights are downloaded."""
        with _blaming(name):
            if not location.has(CONFIG_FILE):
                raise VlmeshError(f"{location.name} has no {CONFIG_FILE}")
            config, path = LoraConfig.read(read_json(location.folder / CONFIG_FILE)), _fetch_weights(location)
            versions = FileVersions([path])
            contents, digest = sort_tensors(read_header(path), config), _digest(location.folder)
            _check_finite(path, contents)
            versions.check(path)
        return cls(name, location, digest, config, contents, versions)

    @property
    def path(self) -> Path:
        return self.location.folder / WEIGHTS_FILE

    def place(self, checkpoint: Base, model: Model) -> Placement:
        """Raises unless it fits the decoder."""
        with self.blamed():
            return place(self.contents, model, self.bases(checkpoint))

    def trained_pairs(self, prefixes: tuple[str, ...]) -> dict[str, Pair]:
        """Those on stored tensors under the prefixes, by `module_key`. A frozen module's b is still all zeros."""
        starts = tuple(map(module_key, prefixes))
        pairs = {key: pair for key, pair in self.contents.pairs.items() if f"{key}.".startswith(starts)}
        with self.blamed():
            return {key: pair for key, pair in pairs.items() if self.stored_bytes(pair.b).strip(b"\0")}

    def bases(self, checkpoint: Base) -> str:
        """Ends the message for a pair that does not fit."""
        trained_on = self.config.base_model_name_or_path or "a base that it does not name"
        return f"it was made for {trained_on}, and the model is {checkpoint.base.name}"

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Errors within it name the adapter."""
        return _blaming(self.name)

    def stored_bytes(self, tensor: StoredTensor, start: int = 0, stop: int | None = None) -> bytes:
        """Of the file that `digest` is of."""
        span = tensor.span[start:stop]
        with self.path.open("rb") as file:
            file.seek(span.start)
            data = file.read(len(span))
        if not self._versions.are_current() and _digest(self.location.folder) != self.digest:
            raise RestartError(f"{self.path} has changed since the service started")
        return data


def holds_adapter(location: Location) -> bool:
    return any(map(location.has, (CONFIG_FILE, WEIGHTS_FILE, _PICKLE_FILE)))


def _digest(folder: Path) -> str:
    """The same however the settings' text is laid out."""
    with (folder / WEIGHTS_FILE).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(read_json(folder / CONFIG_FILE), sort_keys=True).encode())
    return digest.hexdigest()


def _check_finite(path: Path, contents: Contents) -> None:
    """By the exponent's bits in each value's highest byte, so values from 1.7e38 on count as infinite too."""
    with path.open("rb") as file:
        for tensor in (half for pair in contents.pairs.values() for half in (pair.a, pair.b)):
            size, exponent = 4 if tensor.dtype == "F32" else 2, 0x7C if tensor.dtype == "F16" else 0x7F
            file.seek(tensor.span.start)
            highest = file.read(len(tensor.span))[size - 1 :: size]
            if any(byte in highest for byte in range(256) if byte & exponent == exponent):
                raise VlmeshError(f"tensor {tensor.name} holds values that are no numbers; did its training diverge?")


def _fetch_weights(location: Location) -> Path:
    if not location.has(WEIGHTS_FILE):
        if location.has(_PICKLE_FILE):
            raise VlmeshError(
                f"its weights are a pickle ({_PICKLE_FILE}), which can run code and is never read. Save them as "
                f"{WEIGHTS_FILE}, by `PeftModel.from_pretrained(base, adapter).save_pretrained(new)`"
            )
        if location.commit is None:
            raise VlmeshError(f"{location.name} has no {WEIGHTS_FILE}")
    return location.fetch(WEIGHTS_FILE)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VlmeshError(f"the adapter {name}: cannot read {error.filename}: {error.strerror}") from None
    except VlmeshError as error:
        error.args = (f"the adapter {name}: {error}",)
        raise
