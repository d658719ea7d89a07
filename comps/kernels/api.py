"""The structures and constants of src/api.h, which documents them."""

from pathlib import Path
from typing import Any

from cffi import FFI

SOURCES = Path(__file__).with_name("src")

ffi: Any = FFI()  # its stubs know neither the fields of structures nor that arrays are buffers
ffi.cdef((SOURCES / "api.h").read_text())
constants = ffi.dlopen(None)  # they come from the header, so they need no build

Pointer = Any
"""One from `ffi.new` or `ffi.from_buffer` keeps its memory alive. A copy of it in a structure does not."""
