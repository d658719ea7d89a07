"""The header of a safetensors file, read with no library for tensors."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from ...common.errors import VlmeshError

_LONGEST = 100_000_000  # safetensors' own limit
FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    span: range
    """Its bytes in the file."""


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Raises unless the file holds all that it lists."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = dict(json.loads(file.read(min(start - 8, _LONGEST))))
            header.pop("__metadata__", None)
            entries = TypeAdapter(dict[str, _Entry]).validate_python(header)
        except (ValueError, TypeError, RecursionError):
            raise VlmeshError(f"{path} has no safetensors header: it is cut short, or only a Git LFS pointer") from None
    tensors = {}
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        span = range(start + entry.data_offsets[0], start + entry.data_offsets[1])
        if span.stop > size:
            raise VlmeshError(f"{path} is cut short: it has {size} bytes, and tensor {name} ends at {span.stop}")
        bits = re.search(r"\d{1,2}", entry.dtype)
        if 8 * len(span) != math.prod(entry.shape) * (int(bits[0]) if bits else 8):
            raise VlmeshError(f"{path} gives tensor {name} {len(span)} bytes, which do not fit its shape")
        tensors[name] = StoredTensor(name, entry.dtype, entry.shape, span)
    return tensors


def stored_type(path: Path, name: str) -> str | None:
    """As in BF16. None if the file is absent, broken or without that tensor: loading it will say which."""
    entry = _unchecked(path).get(name)
    return str(entry.get("dtype")) if isinstance(entry, dict) else None


def tensor_names(path: Path) -> set[str] | None:
    """None if the file is absent or broken."""
    return set(_unchecked(path)) or None


def _unchecked(path: Path) -> dict[str, Any]:
    """Checking takes most of the time, and every service reads this."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return dict(json.loads(file.read(length))) if length <= _LONGEST else {}
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
