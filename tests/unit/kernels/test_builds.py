"""The choice among the kernels' builds."""

import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.paths import ROOT
from vlmesh import kernels
from vlmesh.common import host
from vlmesh.common.errors import VlmeshError
from vlmesh.kernels.library import Kernels, _load

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

SKYLAKE = "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("sse4_2 avx", ""),
        ("avx2 fma f16c", "avx2"),
        (SKYLAKE, "avx512"),
        (f"{SKYLAKE} avx512_vnni", "avx512_vnni"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16", "avx512_bf16"),
        ("fp asimd crc32", "neon"),
        ("fp asimd asimdhp asimddp", "neon_dotprod"),
    ],
)
def test_a_cpu_gets_the_fastest_build_that_it_runs(monkeypatch, flags, expected):
    monkeypatch.setattr(host, "cpu_flags", lambda: frozenset(flags.split()))
    monkeypatch.setattr(kernels, "library_path", Path)
    assert kernels.instruction_set() == expected
    assert bool(kernels.unavailable()) == (not expected)


@needs_kernels
def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, "mmx")
    with pytest.raises(VlmeshError, match=r"VLMESH_INSTRUCTION_SET is 'mmx'.*(avx2|neon)"):
        Kernels(1)


@needs_kernels
def test_a_build_of_other_sources_is_refused(tmp_path, monkeypatch):
    (tmp_path / "decoder.c").write_text("newer")
    monkeypatch.setattr("vlmesh.kernels.library.SOURCES", tmp_path)
    _load.cache_clear()
    with pytest.raises(VlmeshError, match=r"other sources.*make setup"):
        Kernels(1)


def test_a_machine_with_a_compiler_has_the_kernels():
    """Their build is optional, so an error in it would otherwise only make these tests skip."""
    if "AVX2" in kernels.unavailable() or not shutil.which(sysconfig.get_config_var("CC").split()[0]):
        pytest.skip("they cannot be built or run here")
    builds = runpy.run_path(str(ROOT / "setup.py"))["INSTRUCTION_SETS"][platform.machine()]
    assert all(kernels.library_path(name) and name in kernels.NEEDED_FLAGS for name in builds)


def test_asking_for_them_imports_no_numpy():
    code = "import sys; from vlmesh import kernels; kernels.unavailable(); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
