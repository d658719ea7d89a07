"""Builds the native kernels, once for each instruction set. Where that fails, vlmesh is installed without them."""

import copy
import platform
import sys
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("comps/kernels/src")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
ARM = ["-fno-schedule-insns"]  # else GCC moves a tile's loads so far ahead that its sums leave the registers
INSTRUCTION_SETS = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": [*VNNI, "-mavx512bf16"]},
    "aarch64": {"neon": [*ARM, "-march=armv8-a"], "neon_dotprod": [*ARM, "-march=armv8.2-a+dotprod"]},
}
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


class BuildSideBySide(build_ext):
    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        apart = copy.copy(self)
        apart.build_temp = f"{self.build_temp}/{extension.name}"  # the builds share the names of their object files
        build_ext.build_extension(apart, extension)


def checksum() -> str:
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(SOURCES.rglob('*.[ch]'))))}u"


def kernels(name: str, flags: list[str]) -> Extension:
    """A plain shared library for cffi. It uses nothing of Python's, so one build serves every version."""
    return Extension(
        f"vlmesh.kernels._{name}",
        sorted(map(str, SOURCES.glob("*.c"))),
        depends=sorted(map(str, SOURCES.rglob("*.h"))),
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        define_macros=[("SOURCE_CHECKSUM", checksum())],
        libraries=["m"],
        py_limited_api=True,
        optional=True,  # so a compiler that lacks one instruction set still builds the others
    )


if __name__ == "__main__":
    builds = INSTRUCTION_SETS.get(platform.machine(), {}) if sys.platform == "linux" else {}
    setup(ext_modules=[kernels(name, flags) for name, flags in builds.items()], cmdclass={"build_ext": BuildSideBySide})
