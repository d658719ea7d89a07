"""Starts the processes of a mesh on this machine."""

import asyncio
import logging
import os
import shutil
import socket
import sys
import tempfile
import time
from typing import Any
from urllib.parse import quote

from ... import kernels
from ...common.errors import VlmeshError
from ...models.checkpoint import Checkpoint
from ...scheduler.redis_client import StoreUnavailableError
from ...scheduler.store import RedisStore
from ..flags import as_variables
from ..services import SERVICES
from ..settings import ServeSettings
from .placement import EncoderPlacement, StagePlacement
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
    # A socket in a private folder, since whoever can write the lease can make a scheduler call them.
    short = None if len(tempfile.gettempdir()) < 64 else "/tmp"  # a socket's path has about 100 bytes
    folder = supervisor.resources.enter_context(tempfile.TemporaryDirectory(prefix="vlmesh-", dir=short))
    path = os.path.join(folder, "redis.sock")
    options = ["--port", "0", "--unixsocket", path, "--dir", folder, "--save", "", "--hz", "1"]
    supervisor.start("redis", [program, *options], quiet=True)
    deadline = time.monotonic() + REDIS_START_TIMEOUT_S
    while time.monotonic() < deadline:
        supervisor.check()
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == 0:
                return f"unix://{quote(path)}"
        time.sleep(0.02)
    raise VlmeshError(f"{program} did not start within {REDIS_START_TIMEOUT_S:.0f} s")


def check_redis(url: str, mesh_name: str) -> None:
    """A scheduler would wait for it without end."""
    store = RedisStore(url, mesh_name)
    try:
        asyncio.run(store.load())
    except StoreUnavailableError as error:
        raise VlmeshError(f"--redis-url: cannot use {store.name}: {error}") from None


class Launcher:
    """Starts services with their settings in the environment, where other users cannot read them."""

    def __init__(self, supervisor: Supervisor, checkpoint: Checkpoint, shared: dict[str, Any]) -> None:
        self._supervisor = supervisor
        self._shared = shared | {"revision": checkpoint.revision if checkpoint.is_pinned else None}
        inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith("VLMESH_")}
        inherited |= {name: os.environ[name] for name in [kernels.VARIABLE] if name in os.environ}
        self._environment = inherited | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    def start(self, role: str, name: str = "", /, **own: object) -> None:
        fields = SERVICES[role][0].model_fields
        values = as_variables({k: v for k, v in (self._shared | own).items() if k in fields and v is not None})
        # -P keeps files in the current folder from shadowing modules.
        self._supervisor.start(name or role, [sys.executable, "-P", "-m", "vlmesh", role], self._environment | values)


def start_mesh(
    supervisor: Supervisor,
    settings: ServeSettings,
    checkpoint: Checkpoint,
    stages: list[StagePlacement],
    encoder: EncoderPlacement | None,
    spares: list[dict[str, Any]],
    scheduler_ports: list[int],
) -> None:
    """The gateway listens on --host, and with --nnodes the scheduler on all addresses. The rest stay on loopback.

    With spares too, any host's stage may come to mirror any other, or to have its place and so to call the encoder.
    """
    overrides = {
        "host": LOOPBACK,
        "advertise_host": None,
        "port": 0,
        "scheduler": ",".join(f"{LOOPBACK}:{port}" for port in scheduler_ports),
        "redis_url": settings.redis_url or start_redis(supervisor),
        "pipeline_parallel_size": len(stages) * settings.nnodes,
    }
    if settings.standby_schedulers and not overrides["redis_url"]:
        raise VlmeshError("--standby-schedulers needs Redis: install redis-server, or give --redis-url")
    launcher = Launcher(supervisor, checkpoint, settings.model_dump() | overrides)
    everywhere = "::" if ":" in (settings.advertise_host or "") else "0.0.0.0"
    outward = {"host": everywhere, "advertise_host": settings.advertise_host} if settings.nnodes > 1 else {}
    with_spares = outward if spares else {}
    for port in scheduler_ports:
        launcher.start("scheduler", port=port, **outward)
    for index, stage in enumerate(stages):
        launcher.start("llm-stage", f"llm-stage {index}", stage_index=index, **stage.flags, **with_spares)
    for flags in spares:
        launcher.start("llm-stage", "a spare llm-stage", **flags, **with_spares)
    if encoder:
        launcher.start("vision-encoder", **encoder.flags, **with_spares)
    if not settings.skip_tokenizer_init:
        launcher.start("tokenizer")
    launcher.start("gateway", host=settings.host, port=settings.port, advertise_host=settings.advertise_host)
