import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    for kernel in ("_norm", "_activate", "_fill_cache", "_attend", "_join", "_pick"):
        assert f"sm_80 {kernel} " in done.stdout and f"sm_90 {kernel} " in done.stdout
    assert "sm_90 _attend wgmma" in done.stdout
