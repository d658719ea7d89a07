"""What rank 0 tells the other ranks over their standard input: named arrays in safetensors' format.

A pipe lets an idle rank sleep, where a collective would spin or time out, and it ends when rank 0 does.
"""

from typing import IO

from safetensors import numpy as safetensors

from ....common.tensors import Array


def encode(arrays: dict[str, Array]) -> bytes:
    data: bytes = safetensors.save(arrays)
    return len(data).to_bytes(8, "little") + data


def receive(pipe: IO[bytes]) -> dict[str, Array] | None:
    """None once rank 0 is gone."""
    size = int.from_bytes(pipe.read(8), "little")
    data = pipe.read(size)
    return safetensors.load(data) if size and len(data) == size else None
