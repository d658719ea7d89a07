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


def compile_command(name: str, library: Path) -> list[str | Path]:
    if name in NEON:
        compiler = ["aarch64-linux-gnu-gcc", *NEON[name]]
    else:
        extensions = [flag.replace("-m", "-DEMULATED_", 1) for flag in AVX512[name]]
        compiler = ["gcc", *SETUP["AVX2"], *extensions, "-include", HERE / "avx512.h", "-Wno-psabi"]
    options = ["-shared", "-fPIC", "-pthread", f"-DSOURCE_CHECKSUM={SETUP['checksum']()}", "-Wl,--no-undefined"]
    return [*compiler, *SETUP["FLAGS"], *options, *SETUP["SOURCES"].glob("*.c"), "-lm", "-o", library]


def pytest_command(name: str, arguments: list[str]) -> list[str | Path]:
    if name in NEON:  # its Python lacks torch, which tests/conftest.py needs too
        pytest, tests = [ARM_PYTHON, "-m", "pytest", "--noconftest"], TESTS
    else:
        pytest, tests = [sys.executable, "-m", "pytest"], TESTS + TESTS_WITH_TORCH
    names_tests = any(argument.startswith("tests/") for argument in arguments)
    return [*pytest, "-q", "-p", "emulated_build", *([] if names_tests else tests), *arguments]


def passes(name: str, arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{name}.so")
        Path(folder, "vlmesh").symlink_to(ROOT / "comps")
        variables = os.environ | {"EMULATED_BUILD": str(library), "PYTHONPATH": f"{folder}:{HERE}"}
        for command in compile_command(name, library), pytest_command(name, arguments):
            done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if done.returncode:
                break
    print(f"{name}:\n{done.stdout}", flush=True)
    return not done.returncode


def main() -> None:
    os.chdir(ROOT)
    known = [*NEON, *AVX512]  # the slowest first
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    names, arguments = sys.argv[1:split] or known, sys.argv[split + 1 :]
    if unknown := set(names) - set(known):
        sys.exit(f"{', '.join(unknown)} cannot be emulated; there are {', '.join(known)}")
    for tools in {"arm" if name in NEON else "simde" for name in names}:
        subprocess.run([HERE / "ensure.sh", tools], check=True)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(lambda name: passes(name, arguments), names))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
