"""Runs the kernels' tests on builds that this x86-64 CPU may lack: `run.py [BUILD ...] [-- PYTEST ARGUMENTS]`.

AVX-512 is compiled to AVX2 through SIMDe. NEON is compiled for ARM and runs under qemu-user, in Debian's ARM Python.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
AVX512 = {name: flags for name, flags in SETUP["INSTRUCTION_SETS"]["x86_64"].items() if name != "avx2"}
NEON = SETUP["INSTRUCTION_SETS"]["aarch64"]
ARM_PYTHON = ROOT / ".tools/arm64/usr/bin/python"
TESTS = ["tests/unit/kernels", "--ignore=tests/unit/kernels/test_builds.py"]
TESTS_WITH_TORCH = ["tests/unit/llm_stage/backends/test_native.py"]


def build(name: str, folder: str) -> None:
    if name in NEON:
        compiler = ["aarch64-linux-gnu-gcc", *SETUP["FLAGS"], *NEON[name]]
    else:
        extensions = [flag.replace("-m", "-DEMULATED_", 1) for flag in AVX512[name]]
        compiler = ["gcc", *SETUP["FLAGS"], *SETUP["AVX2"], *extensions, "-include", HERE / "avx512.h", "-Wno-psabi"]
    options = ["-shared", "-fPIC", "-pthread", f"-DSOURCE_CHECKSUM={SETUP['checksum']()}", "-Wl,--no-undefined"]
    subprocess.run([*compiler, *options, *SETUP["SOURCES"].glob("*.c"), "-lm", "-o", f"{folder}/{name}.so"], check=True)


def passes(names: list[str], pytest: list[str | Path]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(lambda name: build(name, folder), names))
        Path(folder, "vlmesh").symlink_to(ROOT / "comps")
        environment = os.environ | {"EMULATED_BUILDS": folder, "PYTHONPATH": f"{folder}:{HERE}"}
        return subprocess.run([*pytest, "-q", "-p", "emulated_builds"], env=environment).returncode == 0


def main() -> None:
    os.chdir(ROOT)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    names, arguments = sys.argv[1:split] or [*AVX512, *NEON], sys.argv[split + 1 :]
    if unknown := set(names) - {*AVX512, *NEON}:
        sys.exit(f"{', '.join(unknown)} cannot be emulated; there are {', '.join([*AVX512, *NEON])}")
    names_tests = any(argument.startswith("tests/") for argument in arguments)
    results = []
    if wide := [name for name in names if name in AVX512]:
        subprocess.run([HERE / "ensure.sh", "simde"], check=True)
        tests = [] if names_tests else TESTS + TESTS_WITH_TORCH
        results.append(passes(wide, [sys.executable, "-m", "pytest", *tests, *arguments]))
    if arm := [name for name in names if name in NEON]:
        subprocess.run([HERE / "ensure.sh", "arm"], check=True)
        tests = [] if names_tests else TESTS
        # tests/conftest.py needs torch, which this Python lacks.
        results.append(passes(arm, [ARM_PYTHON, "-m", "pytest", "--noconftest", *tests, *arguments]))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
