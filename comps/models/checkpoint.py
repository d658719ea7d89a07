"""A checkpoint's files, in a folder or on the Hugging Face hub. Nothing in them is ever executed."""

import functools
import hashlib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.errors import VlmeshError
from .adapters import Adapter, holds_adapter
from .adapters.base import find_base, names_another_base
from .config import Json, read_json
from .files.checksums import TEMPLATE_FILES, tokenizer_checksums
from .files.fingerprint import fingerprint, fingerprint_of
from .files.header import stored_type
from .files.ir_graph import GRAPH_FILE, WEIGHTS_FILE, IrTensor, read_ir
from .files.location import Location
from .quantisation.refusals import unsupported

log = logging.getLogger(__name__)

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_TWO_REVISIONS = re.compile(r"([0-9a-f]{40})\+([0-9a-f]{40})")  # an adapter's, and its base's
_GGUF = re.compile(r"(\.gguf|gguf:\w+)$", re.IGNORECASE)  # a file, or as in org/name-GGUF:Q4_K_M
_VISION_GRAPH_FILE = "openvino_language_model.xml"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", GRAPH_FILE, _VISION_GRAPH_FILE]
_SAFETENSORS = (".safetensors", ".safetensors.index.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BESIDE_VOCABULARY = ("merges.txt", "added_tokens.json", "special_tokens_map.json")
_UNCHECKED_WEIGHTS = (
    "%s: its base %s cannot be opened, so the adapter is applied to the weights beside it. "
    "If those have it merged already, serve a copy without the adapter's files"
)
_UNUSED_WEIGHTS = (
    "%s: the adapter is applied to its base %s, since the weights beside it may have it merged already. "
    "To apply it to those, remove base_model_name_or_path from adapter_config.json"
)


@dataclass(frozen=True)
class Checkpoint:
    """`folder` holds the small files. Weights come down one shard at a time, as they are asked for.

    If the model is an adapter, `folder` and `on_hub` are its base's, and `name` and `revision` open both again.
    """

    name: str
    revision: str
    folder: Path
    on_hub: bool
    adapter: Adapter | None = None
    """It applies to every row that names no other."""

    _bare: "Checkpoint | None" = None

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        both = _TWO_REVISIONS.fullmatch(revision or "")
        own_revision, base_revision = both.groups() if both else (revision, None)
        location = _find(model, own_revision)
        own = cls._at(location)
        if not holds_adapter(location):
            return own
        adapter = Adapter.read(model, location)
        return own._base_of(adapter, base_revision).with_adapter(adapter)

    def _base_of(self, adapter: Adapter, revision: str | None) -> "Checkpoint":
        """Of the adapter in this folder. Weights beside one often have it merged, so the base that it names wins.

        A merge writes floats, so quantised weights were put there to be its base.
        """
        if not self._has_weights:
            return self._at(find_base(adapter, revision, _find))
        is_quantised = self.json("config.json").get("quantization_config")
        if revision == self.revision or is_quantised or not names_another_base(adapter):
            return self
        try:
            named = self._at(find_base(adapter, revision, _find))
        except VlmeshError:
            if revision:
                raise
            named = None
        if named is None or not named._has_weights:
            log.warning(_UNCHECKED_WEIGHTS, self.name, adapter.config.base_model_name_or_path)
            return self
        if not (self.on_hub or named.on_hub) and self._weights_fingerprint == named._weights_fingerprint:
            return self  # as on a host that has only this folder
        log.warning(_UNUSED_WEIGHTS, self.name, named.name)
        return named

    @property
    def _has_weights(self) -> bool:
        return (self.folder / "config.json").exists() and (self.has(self.weights_file) or self.is_ir)

    @property
    def _weights_fingerprint(self) -> str:
        return fingerprint_of(self.folder / shard for shard in self.shards())

    def with_adapter(self, adapter: Adapter) -> "Checkpoint":
        revision = f"{_adapter_revision(adapter)}+{self.revision}"
        return replace(self, name=adapter.name, revision=revision, adapter=adapter, _bare=self)

    @classmethod
    def _at(cls, location: Location) -> "Checkpoint":
        revision = location.commit or fingerprint(location.folder)
        return cls(location.name, revision, location.folder, on_hub=location.commit is not None)

    @property
    def bare(self) -> "Checkpoint":
        """Without its adapter."""
        return self._bare or self

    @property
    def base(self) -> Location:
        """Of the weights."""
        return Location(self.bare.name, self.folder, self.bare.revision if self.on_hub else None)

    def check_revision(self, revision: str | None = None) -> None:
        """Raises unless the files are still those of the revision, by default the one that they were opened at."""
        wanted, found = revision or self.revision, self.base.commit or fingerprint(self.folder)
        if self.adapter:
            found = f"{_adapter_revision(self.adapter)}+{found}"
        if found != wanted:
            raise VlmeshError(
                f"the files of {self.name} have changed: they are revision {found}, but the mesh serves {wanted}; "
                "put them back, or stop all services and start them again"
            )

    @property
    def parts(self) -> tuple["Checkpoint", ...]:
        """Each without an adapter. The files of the first overrule those of the next, but for the model's own."""
        if self.adapter is None or self.adapter.location.folder == self.folder:
            return (self.bare,)
        own = self.adapter.location
        return Checkpoint(own.name, own.commit or "", own.folder, on_hub=own.commit is not None), self.bare

    @property
    def is_pinned(self) -> bool:
        """Whether another process needs `revision` to get the same files."""
        return any(part.on_hub for part in self.parts)

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this file, downloaded or not."""
        return self._source(name).has(name)

    def path(self, name: str) -> Path:
        """Of a small file, which may not exist."""
        return self._source(name).folder / name

    def _source(self, name: str) -> Location:
        if self.adapter and name != "config.json" and not name.endswith((*_SAFETENSORS, ".bin", ".xml")):
            own = self.adapter.location
            if any(map(own.has, _VOCABULARIES if name in _VOCABULARIES + _BESIDE_VOCABULARY else (name,))):
                return own
        return self.base

    def json(self, name: str) -> Json:
        return read_json(self.path(name))

    def optional_json(self, name: str) -> Json:
        return self.json(name) if self.path(name).exists() else {}

    def image_processor_config(self) -> Json:
        """Empty if the checkpoint has none."""
        return self._processor_config("image_processor", "preprocessor_config.json")

    def video_processor_config(self) -> Json:
        """Empty if the checkpoint has none."""
        return self._processor_config("video_processor", "video_preprocessor_config.json")

    def _processor_config(self, key: str, file: str) -> Json:
        found = (
            part.optional_json("processor_config.json").get(key) or part.optional_json(file) for part in self.parts
        )
        return next(filter(None, found), {})

    @functools.cached_property
    def weights_file(self) -> str:
        """The safetensors file or index that transformers would load. Saving a model can leave another behind."""
        named = self.optional_json("config.json").get("transformers_weights")
        if named is None:
            if (self.folder / "quantize_config.json").exists() and not (self.folder / INDEX_FILE).exists():
                # AutoGPTQ names its file after the bits and the groups.
                own = [name for name in self.base.files(".safetensors") if name.startswith("gptq_model")]
                return own[0] if len(own) == 1 and not self.has(SINGLE_FILE) else SINGLE_FILE
            return INDEX_FILE if (self.folder / INDEX_FILE).exists() and not self.has(SINGLE_FILE) else SINGLE_FILE
        if not (isinstance(named, str) and Path(named).name == named and named.endswith(_SAFETENSORS)):
            raise VlmeshError(f"config.json: transformers_weights must name safetensors beside it, not {named!r}")
        return named

    @functools.cached_property
    def weight_index(self) -> dict[str, str] | None:
        """The shard of each tensor, or None if the weights are one file."""
        if not self.weights_file.endswith(".json"):
            return None
        index = self.json(self.weights_file).get("weight_map")
        shards = index.values() if isinstance(index, dict) else ()
        if not shards or not all(isinstance(shard, str) and Path(shard).name == shard for shard in shards):
            raise VlmeshError(f"{self.weights_file} needs a weight_map from tensor names to file names")
        return index

    @functools.cached_property
    def is_ir(self) -> bool:
        """Whether the weights are an OpenVINO IR. Safetensors that lie beside one are used instead."""
        has_ir = any((self.folder / name).exists() for name in (GRAPH_FILE, WEIGHTS_FILE, _VISION_GRAPH_FILE))
        return has_ir and not self.has(self.weights_file)

    @functools.cached_property
    def ir_tensors(self) -> dict[str, IrTensor]:
        return read_ir(self.folder / GRAPH_FILE)

    def stored_type(self, name: str) -> str | None:
        """A tensor's type in its file's own words, if that file is here. Nothing is downloaded."""
        if self.is_ir:
            return self.ir_tensors[name].values.element_type if name in self.ir_tensors else None
        shard = self.weight_index.get(name) if self.weight_index else self.weights_file
        return stored_type(self.folder / shard, name) if shard else None

    def shards(self) -> list[str]:
        if self.is_ir:
            return [WEIGHTS_FILE]
        return sorted(set(self.weight_index.values())) if self.weight_index else [self.weights_file]

    def download(self) -> Path:
        """The folder, with all weights in it."""
        for shard in self.shards():
            self.fetch(shard)
        return self.folder

    def fetch(self, shard: str) -> Path:
        """The path of a weight file, which is downloaded if need be."""
        path = self._source(shard).fetch(shard)
        if not path.exists():
            hint = "; weights must be safetensors or an OpenVINO IR" if shard == SINGLE_FILE else ""
            raise VlmeshError(f"the checkpoint has no {shard} (looked in {self.folder}){hint}")
        return path


def _find(model: str, revision: str | None) -> Location:
    if _GGUF.search(model) and not Path(model).expanduser().is_dir():
        raise unsupported("GGUF files")
    location = Location.find(model, revision, _SMALL_FILES, "config.json")
    if location.files(".gguf") and not (location.files(".safetensors") or location.files(WEIGHTS_FILE)):
        raise unsupported("GGUF files")
    return location


def _adapter_revision(adapter: Adapter) -> str:
    """It covers the files that overrule the base's too, since only the base's have checksums of their own."""
    if adapter.location.commit:
        return adapter.location.commit
    folder = adapter.location.folder
    parts = adapter.digest, fingerprint(folder), tokenizer_checksums(folder, *TEMPLATE_FILES)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]
