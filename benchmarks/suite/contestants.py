"""Starts vlmesh and its peers, all with the same number of threads. Peers are installed into .tools/ when missing."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import psutil
from huggingface_hub import snapshot_download

from support.environments import NO_TELEMETRY, Environment, made_once, ours
from support.installs import released
from support.ir_export import intel, smollm2_int8
from support.mesh import SMOLLM, Api, serve, wait_for
from support.tools import install_tool
from vlmesh.common import host
from vlmesh.common.rpc.network import free_port

from .load import Server

THREADS = host.default_threads()
INT8 = "--quantization int8 --num-speculative-tokens 0"

_WORKERS = Path(__file__).with_name("workers")
_LLAMA_CPP = "llama-cpp-python[server]==0.3.38"


def client_of(api: Api) -> Server:
    return Server(api.url, {"ignore_eos": True})


@contextlib.contextmanager
def vlmesh(flags: str, model: str = SMOLLM) -> Iterator[Server]:
    with serve(model, f"{flags} --log-level warning") as api:
        yield client_of(api)


@contextlib.contextmanager
def released_vlmesh(flags: str) -> Iterator[Server]:
    install = released()
    with serve(SMOLLM, f"{flags} --log-level warning", install.environment(), program=install.command) as api:
        yield client_of(api)


@contextlib.contextmanager
def pinned(cpus: list[int], model: str = SMOLLM) -> Iterator[Server]:
    """A stage with one thread on each of these cores. The other services and the client run wherever there is time."""
    with serve(model, f"{INT8} --threads 1 --pipeline-parallel-size {len(cpus)} --log-level warning") as api:
        for stage, cpu in zip(api.members("llm-stage"), cpus, strict=True):
            for thread in psutil.Process(stage["pid"]).threads():
                os.sched_setaffinity(thread.id, {cpu})
        yield client_of(api)


@contextlib.contextmanager
def _worker(command: list[Any], env: dict[str, str]) -> Iterator[Callable[..., float]]:
    """A peer that is a library gets a process of its own, and times each job itself."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*map(str, command), str(THREADS)], env=os.environ | env, text=True, **pipes) as process:

        def ask(**job: object) -> float:
            print(json.dumps(job), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask


def genai() -> contextlib.AbstractContextManager[Callable[..., float]]:
    return _worker([intel().python, _WORKERS / "with_genai.py", smollm2_int8()], NO_TELEMETRY)


def transformers(model: str, env: dict[str, str]) -> contextlib.AbstractContextManager[Callable[..., float]]:
    return _worker([sys.executable, _WORKERS / "with_transformers.py", model], env)


def llama_cpp_library(checkpoint: Path, kind: str) -> contextlib.AbstractContextManager[Callable[..., float]]:
    """With weights of this GGUF type, in the process that asks it for steps."""

    def make(folder: Path) -> None:
        folder.mkdir()
        writer = Environment("gguf", "gguf==0.19.0", *ours("ml-dtypes", "numpy", "safetensors"))
        writer.run(_WORKERS / "write_gguf.py", checkpoint, folder / "model.gguf", kind)

    folder = made_once(f"{checkpoint.name}-{kind}", (checkpoint / "config.json").read_text(), make)
    python = Environment("llama-cpp", _LLAMA_CPP).python
    return _worker([python, _WORKERS / "with_llama_cpp.py", folder / "model.gguf"], {})


@contextlib.contextmanager
def _server(command: list[Any], port: int, env: dict[str, str]) -> Iterator[str]:
    url, quiet = f"http://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def answers() -> bool:
        assert process.poll() is None, f"{command[0]} ended with status {process.returncode}"
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/v1/models", trust_env=False).is_success
        return False

    with subprocess.Popen(list(map(str, command)), env=os.environ | env, **quiet) as process:
        try:
            wait_for(answers, command[0], timeout=300)
            yield url
        finally:
            process.terminate()


@contextlib.contextmanager
def _ollama_server(folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    port = free_port()
    env = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(folder / "models")}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_FLASH_ATTENTION": "0", "OLLAMA_KEEP_ALIVE": "-1"}
    env |= {"OLLAMA_NUM_PARALLEL": "8", "OLLAMA_CONTEXT_LENGTH": "512"}
    with _server([install_tool("ollama"), "serve"], port, env) as url:
        yield url, env


def _ollama_folder() -> Path:
    """Holds SmolLM2 as a GGUF file at q8_0."""
    settings = f'PARAMETER num_thread {THREADS}\nPARAMETER repeat_penalty 1\nTEMPLATE "{{{{ .Prompt }}}}"\n'

    def make(folder: Path) -> None:
        source = folder / "source"
        snapshot_download(SMOLLM, local_dir=source, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
        (folder / "Modelfile").write_text(f"FROM {source}\n{settings}")
        with _ollama_server(folder) as (_, env):
            command = [install_tool("ollama"), "create", "smollm2", "-q", "q8_0", "-f", folder / "Modelfile"]
            subprocess.run(command, env=os.environ | env, check=True, capture_output=True)

    return made_once("smollm2-q8", settings, make)


@contextlib.contextmanager
def ollama() -> Iterator[Server]:
    with _ollama_server(_ollama_folder()) as (url, _):
        yield Server(url, {"model": "smollm2"})


@contextlib.contextmanager
def llama_cpp() -> Iterator[Server]:
    """Compiled for this CPU, which takes about ten minutes the first time."""
    models = _ollama_folder() / "models"
    (manifest,) = models.glob("manifests/**/smollm2/latest")
    (digest,) = (
        layer["digest"] for layer in json.loads(manifest.read_text())["layers"] if "model" in layer["mediaType"]
    )
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --n_threads {THREADS} --n_threads_batch {THREADS}"
    flags += " --interrupt_requests false --verbose false --logits_all false"
    python, file = Environment("llama-cpp", _LLAMA_CPP).python, models / "blobs" / digest.replace(":", "-")
    with _server([python, "-m", "llama_cpp.server", "--model", file, *flags.split()], port, {}) as url:
        yield Server(url, {"repeat_penalty": 1.0})
