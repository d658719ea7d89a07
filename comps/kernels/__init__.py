"""Kernels in C for Linux, built once for each instruction set. This module only says which build can run."""

import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from ..common import host
from ..common.errors import VlmeshError

VARIABLE = "VLMESH_INSTRUCTION_SET"
REBUILD = "install vlmesh again, in a checkout by `rm .venv/installed*` and then `make serve` or `make setup`"

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_VNNI = _AVX512 | {"avx512_vnni"}
NEEDED_FLAGS = {
    "avx512_bf16": _VNNI | {"avx512_bf16"},
    "avx512_vnni": _VNNI,
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon_dotprod": {"asimd", "asimddp"},
    "neon": {"asimd"},
}


def library_path(name: str) -> Path | None:
    """The build for an instruction set, if the install has it."""
    paths = (Path(__file__).with_name(f"_{name}{suffix}") for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def instruction_sets() -> list[str]:
    """Those that this CPU has and that were built, the fastest first."""
    return [name for name, flags in NEEDED_FLAGS.items() if flags <= host.cpu_flags() and library_path(name)]


def unavailable() -> str:
    """Why the kernels cannot run here, or ""."""
    if not any(flags <= host.cpu_flags() for flags in NEEDED_FLAGS.values()):
        return "the native kernels need Linux, on 64-bit ARM or on x86-64 with AVX2"
    if not instruction_sets():
        return f"the native kernels were not built; get a C compiler and {REBUILD}"
    return ""


def instruction_set() -> str:
    """The one in use: the fastest, unless the environment names another. "" if the kernels are unavailable."""
    usable, wanted = instruction_sets(), os.environ.get(VARIABLE)
    if usable and wanted and wanted not in usable:
        raise VlmeshError(f"{VARIABLE} is {wanted!r}, and this machine runs only {', '.join(usable)}")
    return (wanted or usable[0]) if usable else ""
