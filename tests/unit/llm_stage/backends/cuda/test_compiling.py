"""No kernel goes without being compiled for real GPUs, or without a test against torch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT

FOLDER = Path(__file__).parent
SOURCES = {path.stem: path.read_text() for path in ROOT.glob("comps/llm_stage/backends/torch/cuda/kernels/*.py")}
KERNELS = {
    f"{module}.{name}"
    for module, source in SOURCES.items()
    for name in re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE)
    if any(re.search(rf"\b{name}\[", other) for other in SOURCES.values())  # the others are called by these
}
MOST_SPILLED_BYTES = 256  # of a thread; the tallest tiles spill a few registers


def test_every_kernel_has_a_test_against_torch():
    marks = [re.findall(r"^@launches\((.*?)\)", path.read_text(), re.M | re.S) for path in FOLDER.glob("test_*.py")]
    assert set(re.findall(r"\w+\.\w+", str(marks))) == KERNELS > {"attention._attend"}


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], pytest.param(["--all"], marks=pytest.mark.sweep)], ids=["some", "all"])
def test_every_kernel_compiles_for_ampere_and_hopper(more):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    command = [sys.executable, FOLDER / "compile_kernels.py", *more]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert {(made["sm"], made["kernel"]) for made in compiled} == {(sm, name) for sm in (80, 90) for name in KERNELS}
    for made in compiled:
        assert made["spare_shared_bytes"] >= 0 and made["spilled_bytes"] <= MOST_SPILLED_BYTES, made
    assert {made["kernel"] for made in compiled if made["wgmma"]} >= {"attention._attend", "products._product"}
