"""Tells folders apart by samples of their weights, since reading them whole would take minutes in every service."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ...common.errors import VlmeshError
from .checksums import portable_bytes
from .ir_graph import WEIGHTS_FILE

_NUM_SAMPLES = 256
_SAMPLE_BYTES = 4096


def fingerprint(folder: Path) -> str:
    """Stands in for a commit: equal for copies of a folder, and different after training changed its weights.

    Components of other makers compute it too, so its value for a given folder must never change.
    """
    weights = sorted(folder.glob("*.safetensors")) + sorted(folder.glob(WEIGHTS_FILE))
    return fingerprint_of(weights, sorted(folder.glob("*config.json")))


def fingerprint_of(weights: Iterable[Path], configs: Iterable[Path] = ()) -> str:
    digest = hashlib.sha256()
    try:
        for path in configs:
            digest.update(path.name.encode() + portable_bytes(path))
        for path in weights:
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise VlmeshError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:40]
