"""vlmesh without torch, transformers and OpenVINO, as `make serve` first installs it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from support import installs
from support.mesh import SMOLVLM, Api, Process, serve, token_ids, wait_for
from support.paths import ROOT
from support.pictures import noise, user
from vlmesh import kernels
from vlmesh.common.errors import ERROR_PREFIX
from vlmesh.common.rpc.network import free_port
from vlmesh.common.runtimes import INSTALL_COMMAND, RUNTIMES

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

# It lends this environment's packages, and notes what it was asked for.
INSTALLER = """
import sys, sysconfig
from pathlib import Path
site, *names = map(Path, sys.argv[1:])
(site / "asked.txt").write_text(" ".join(map(str, names)))
for path in Path(sysconfig.get_path("purelib")).glob("openvino*"):
    (site / path.name).symlink_to(path)
"""


@pytest.fixture
def light(tmp_path):
    return installs.light(tmp_path / "light")


def last_words(install, *arguments, **variables):
    command = [install.python, "-P", "-m", "vlmesh", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1].removeprefix(ERROR_PREFIX)


def megabytes(folder):
    return int(subprocess.check_output(["du", "-smL", "--apparent-size", folder]).split()[0])


def test_it_answers_about_a_picture(light, tiny_vlm):
    assert megabytes(light.package.parent) < 500  # uv, pip and byte code come on top
    with serve(tiny_vlm, program=[light.python, "-P", "-m", "vlmesh"]) as api:
        first, second = (token_ids(api.chat([user(noise(64, 64, seed), "What is it?")])) for seed in (1, 2))
    assert len(first) == 8 and first != second


@pytest.mark.parametrize(
    ("command", "who", "names"),
    [
        ("serve --port 0 --backend torch", "this model with these flags", ["torch"]),
        ("serve --port 0 --backend torch,openvino", "this model with these flags", ["openvino", "torch"]),
        ("llm-stage --port 0 --backend openvino --scheduler 127.0.0.1:{port}", "this llm-stage", ["openvino"]),
        ("verify", "vlmesh verify", ["torch"]),
    ],
)
def test_a_missing_runtime_is_named_with_the_command_that_installs_it(light, tiny_text, command, who, names):
    said = last_words(light, *command.format(port=free_port()).split(), tiny_text)
    install = f"{light.python} -m pip install {' '.join(names)}"
    assert said == f"{who} needs {' and '.join(names)}, which this environment lacks: run `{install}`"


def test_a_tower_that_needs_torch_says_so_before_anything_starts(light, tiny_vlm):
    said = last_words(light, "serve", tiny_vlm, "--port", 0, "--backend", "openvino", VLMESH_DTYPE="float32")
    assert said.startswith("this model with these flags needs openvino and torch")


def test_it_adds_what_a_variable_needs_and_no_more(light, tiny_text):
    site = light.package.parent
    variables = {
        INSTALL_COMMAND: shlex.join([sys.executable, "-c", INSTALLER, str(site)]),
        "VLMESH_BACKEND": "openvino",
    }
    with serve(tiny_text, "--pipeline-parallel-size 1", variables, program=[light.python, "-P", "-m", "vlmesh"]) as api:
        assert [stage["backend"] for stage in api.members("llm-stage")] == ["openvino"]
    assert (site / "asked.txt").read_text() == "openvino"


@pytest.mark.parametrize(("installer", "cause"), [("false", "installing torch by"), ("true", "needs torch")])
def test_an_install_that_fails_ends_the_start(light, tiny_text, installer, cause):
    flags = ["--port", 0, "--backend", "torch"]
    assert cause in last_words(light, "serve", tiny_text, *flags, **{INSTALL_COMMAND: installer})


@pytest.mark.parametrize(("cards", "cause"), [(1, "this machine's GPU needs torch"), (0, "no GPU is visible")])
def test_a_card_needs_torch_and_a_driver_alone_does_not(light, tiny_text, tmp_path, cards, cause):
    source = f"int cuInit(int flags) {{ return 0; }} int cuDeviceGetCount(int *n) {{ *n = {cards}; return 0; }}"
    compiler = [*sysconfig.get_config_var("CC").split(), "-shared", "-fPIC", "-xc", "-"]
    subprocess.run([*compiler, "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True)
    flags = ["--port", 0, "--device", "cuda"]
    assert cause in last_words(light, "serve", tiny_text, *flags, LD_LIBRARY_PATH=str(tmp_path))


@pytest.mark.slow
@pytest.mark.real
def test_make_serve_in_a_fresh_clone_stays_under_a_gigabyte(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in tracked.decode().splitlines():
        if (ROOT / name).is_file():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    port = free_port()
    api, make = Api(port), ["make", "-C", tmp_path, f"PYTHON={sys.executable}", f"ARGS=--port {port}"]
    with Process("serve", program=make, env={"PYTHONPATH": "", "MAKEFLAGS": ""}) as process:
        try:
            wait_for(lambda: process.popen.poll() is not None or api.healthy(), "the mesh to start", timeout=500)
            answer = api.chat([user(noise(64, 64), "What is it?", detail="low")])
        finally:
            os.killpg(process.popen.pid, signal.SIGINT)  # as Ctrl-C does; make alone would not pass it on
    assert answer["model"] == SMOLVLM and answer["usage"]["prompt_tokens"] > 64
    installed = {path.name for path in tmp_path.glob(".venv/lib/*/site-packages/*")}
    assert not installed & {*RUNTIMES, "nvidia", "triton"}
    assert megabytes(tmp_path / ".venv/lib") + megabytes(tmp_path / ".venv/bin") < 950
    fresh = installs.Install(tmp_path / ".venv/bin/python", tmp_path / "comps")
    assert "pip install 'torch>=" in last_words(fresh, "serve", SMOLVLM, "--port", 0, "--backend", "torch")
