"""A checkpoint's files, in a folder or on the Hugging Face hub. Nothing in them is ever executed."""

import codecs
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import VlmeshError
from . import hub
from .config import Json, read_json
from .ir_graph import GRAPH_FILE, WEIGHTS_FILE, IrTensor, read_ir

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_VISION_GRAPH_FILE = "openvino_language_model.xml"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", GRAPH_FILE, _VISION_GRAPH_FILE]
_FINGERPRINT_SAMPLES = 256
_FINGERPRINT_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Checkpoint:
    """`folder` holds the small files. Weights come down one shard at a time, as they are asked for."""

    name: str
    revision: str
    folder: Path
    on_hub: bool

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        folder = Path(model).expanduser()
        if folder.is_dir():
            return cls(model, _fingerprint(folder), folder, on_hub=False)
        if folder.exists():
            raise VlmeshError(f"{model} is a file; give the folder that holds config.json")
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise VlmeshError(f"there is no folder {model}")
        snapshot = hub.download_snapshot(model, revision, _SMALL_FILES)
        return cls(model, snapshot.name, snapshot, on_hub=True)

    def json(self, name: str) -> Json:
        return read_json(self.folder / name)

    def optional_json(self, name: str) -> Json:
        return self.json(name) if (self.folder / name).exists() else {}

    def image_processor_config(self) -> Json:
        """Empty if the checkpoint has none."""
        nested: Json | None = self.optional_json("processor_config.json").get("image_processor")
        return nested or self.optional_json("preprocessor_config.json")

    @functools.cached_property
    def weight_index(self) -> dict[str, str] | None:
        """The shard of each tensor, or None if the weights are one file."""
        if not (self.folder / INDEX_FILE).exists():
            return None
        index = self.json(INDEX_FILE).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(v, str) and Path(v).name == v for v in index.values()):
            raise VlmeshError(f"{INDEX_FILE} needs a weight_map from tensor names to file names")
        return index

    @functools.cached_property
    def is_ir(self) -> bool:
        """Whether the weights are an OpenVINO IR. Safetensors that lie beside one are used instead."""
        has_ir = any((self.folder / name).exists() for name in (GRAPH_FILE, WEIGHTS_FILE, _VISION_GRAPH_FILE))
        return has_ir and not self._has_safetensors()

    @functools.cached_property
    def ir_tensors(self) -> dict[str, IrTensor]:
        return read_ir(self.folder / GRAPH_FILE)

    def _has_safetensors(self) -> bool:
        if any((self.folder / name).exists() for name in (SINGLE_FILE, INDEX_FILE)):
            return True
        return self.on_hub and hub.has_file(self.name, self.revision, SINGLE_FILE)

    def shards(self) -> list[str]:
        if self.is_ir:
            return [WEIGHTS_FILE]
        return sorted(set(self.weight_index.values())) if self.weight_index else [SINGLE_FILE]

    def fetch(self, shard: str) -> Path:
        """The path of a weight file, which is downloaded if need be."""
        path = self.folder / shard
        if path.exists():
            return path
        if not self.on_hub:
            hint = "; weights must be safetensors or an OpenVINO IR" if shard == SINGLE_FILE else ""
            raise VlmeshError(f"the checkpoint has no {shard} (looked in {self.folder}){hint}")
        return hub.download_file(self.name, self.revision, shard)


def _fingerprint(folder: Path) -> str:
    """Stands in for a commit: equal for copies of a folder, and different after training changed its weights.

    Weight files are sampled at even distances, since reading them whole would take minutes in every service.
    """
    digest = hashlib.sha256()
    try:
        for path in sorted(folder.glob("*config.json")):
            text = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")  # a copy made on Windows
            digest.update(path.name.encode() + text)
        for path in sorted(folder.glob("*.safetensors")) + sorted(folder.glob(WEIGHTS_FILE)):
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _FINGERPRINT_SAMPLES, _FINGERPRINT_SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
    except OSError as error:
        raise VlmeshError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:40]
