"""Starts the processes of a mesh on this machine."""

import logging
import os
import shutil
import socket
import sys
import time

from ..common import host
from ..common.errors import VlmeshError
from ..common.network import free_port
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from .flags import variable
from .main import SERVICES
from .settings import ServeSettings
from .supervisor import Supervisor

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
REDIS_START_TIMEOUT_S = 20.0


def start_redis(supervisor: Supervisor) -> str | None:
    """Returns the URL of a Redis of our own, or None if there is no server to start."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        log.info("no redis-server or valkey-server on PATH; members and plan stay in the scheduler's memory")
        return None
    port = free_port()
    options = ["--bind", LOOPBACK, "--port", str(port), "--save", "", "--dbfilename", f"vlmesh-{os.getpid()}.rdb"]
    supervisor.start("redis", [program, *options, "--hz", "1"], quiet=True)
    deadline = time.monotonic() + REDIS_START_TIMEOUT_S
    while time.monotonic() < deadline:
        supervisor.check()
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return f"redis://{LOOPBACK}:{port}"
        time.sleep(0.02)
    raise VlmeshError(f"{program} did not start within {REDIS_START_TIMEOUT_S:.0f} s")


def start_mesh(
    supervisor: Supervisor, settings: ServeSettings, checkpoint: Checkpoint, model: Model, backends: list[str]
) -> None:
    """Only the gateway listens on --host. The other services stay on loopback, on free ports."""
    redis_url = settings.redis_url or start_redis(supervisor)
    scheduler_port = free_port()
    shared = settings.model_dump() | {
        "host": LOOPBACK,
        "port": 0,
        "scheduler": f"{LOOPBACK}:{scheduler_port}",
        "revision": checkpoint.revision if checkpoint.on_hub else None,
        "redis_url": redis_url,
        "pipeline_parallel_size": len(backends),
    }
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("VLMESH_")}
    if checkpoint.on_hub:
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    def start(role: str, name: str = "", **own: object) -> None:
        fields = SERVICES[role][0].model_fields
        values = {
            variable(key): str(value) for key, value in (shared | own).items() if key in fields and value is not None
        }
        # -P keeps files in the current folder from shadowing modules.
        supervisor.start(name or role, [sys.executable, "-P", "-m", "vlmesh", role], environment | values)

    start("scheduler", port=scheduler_port)
    memory = host.memory_bytes() // len(backends)
    for index, backend in enumerate(backends):
        start("llm-stage", f"llm-stage {index}", backend=backend, stage_index=index, memory=memory)
    if not settings.skip_tokenizer_init:
        if model.vision:
            start("vision-encoder")
        start("tokenizer")
    start("gateway", host=settings.host, port=settings.port)
