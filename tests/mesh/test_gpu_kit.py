"""`make gpu-check` on a CPU, from a copy of the checkout and a Python that has only what a bare GPU machine has."""

import json
import shutil
import subprocess
import sys

import pytest

from support.engine import conda_install, run
from support.environments import UV, made_once
from support.paths import ROOT

# With a later typer, transformers would bring pydantic along.
BARE = ["torch==2.11.0", "transformers==5.17.0", "huggingface-hub==1.33.0", "numpy==2.5.2", "typer<0.25"]
SIDES = ["mesh", "stage", "transformers", "int4", "experts"]
CASES = ["1 client", "64 clients", "64 clients, top_p only", "prompts"]
# With no GPU a `cuda` test skips before its fixtures. These make the same checkpoints and oracles, on the CPU.
TWINS = [
    "llm_stage/backends/cuda/test_fused_families.py::test_the_largest_step_can_be_profiled",
    "models/families/test_mllama.py::test_the_tower_equals_transformers_on_every_grid",
    "vision_encoder/towers/test_family_towers.py::test_torch_computes_in_16_bits_too",
    "vision_encoder/towers/test_vit_tower.py::test_torch_takes_tiles_in_batches",
]


def bare_python():
    def make(folder):
        conda_install(folder, "python=3.12")
        run(*UV, "pip", "install", "--python", folder / "bin" / "python", *BARE)

    return made_once("bare-gpu-machine", BARE, make) / "bin" / "python"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_kit_runs_every_step_on_a_bare_machine(tmp_path):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    run(sys.executable, tmp_path / "scripts" / "gpu_kit.py", "gather")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 64 * 2**20

    python = bare_python()
    (programs := tmp_path / "programs").mkdir()  # no Redis
    for name in ("make", "tee"):
        (programs / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(programs), "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    check = subprocess.run(["make", "gpu-check", f"PYTHON={python}", "RESULTS=out", "ARGS=--rounds 1"], **options)
    assert check.returncode == 0, check.stdout[-8000:] + check.stderr

    file = tmp_path / "out" / "results.jsonl"
    results = {result["name"]: result for result in map(json.loads, file.read_text().splitlines())}
    assert results["tests"]["skipped"] > 10
    assert all(results[f"{side} {case}"]["tokens_s"] > 0 for side in SIDES for case in CASES)
    assert results["tower"]["tiles"] == 13

    twins = [python, "scripts/gpu_kit.py", "pytest", "-q", "--basetemp=twins", *(f"tests/unit/{t}" for t in TWINS)]
    check = subprocess.run(twins, **options)
    assert check.returncode == 0, check.stdout[-8000:] + check.stderr

    publish = [python, "scripts/gpu_kit.py", "python", "benchmarks/gpu.py", "--publish", "out"]
    assert "only results from a GPU" in subprocess.run(publish, **options).stderr
    file.write_text(file.read_text().replace('"tiny": true', '"tiny": false'))
    subprocess.run(publish, check=True, **options)
    page = (tmp_path / "docs" / "performance.md").read_text()
    assert f"| Decoding, 64 clients | {results['mesh 64 clients']['tokens_s']:,.0f} (" in page
