"""Builds the native kernels, once for each instruction set. Where that fails, vlmesh is installed without them."""

import platform
import sys
import zlib
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
INSTRUCTION_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": [*VNNI, "-mavx512bf16"]}
# A compiler that fused products and sums as it saw fit could make a row's result depend on its place in a batch.
FLAGS = [
    "-std=c11",
    "-O2",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
]


class BuildInTurn(build_ext):
    def build_extensions(self) -> None:
        self.parallel = None  # the builds share the names of their object files
        super().build_extensions()


def kernels(name: str, flags: list[str]) -> Extension:
    """A plain shared library for cffi. It uses nothing of Python's, so one build serves every version."""
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path("comps/kernels/src").rglob("*.[ch]"))))
    return Extension(
        f"vlmesh.kernels._{name}",
        sorted(glob("comps/kernels/src/*.c")),
        depends=sorted(glob("comps/kernels/src/**/*.h", recursive=True)),
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        define_macros=[("SOURCE_CHECKSUM", f"{checksum}u")],
        libraries=["m"],
        py_limited_api=True,
        optional=True,
    )


supported = sys.platform == "linux" and platform.machine() == "x86_64"
setup(
    ext_modules=[kernels(name, flags) for name, flags in INSTRUCTION_SETS.items() if supported],
    cmdclass={"build_ext": BuildInTurn},
)
