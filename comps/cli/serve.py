"""`vlmesh serve`: checks the flags against the model, downloads it, and supervises the mesh."""

import json
import logging
import shlex
import signal
import sys
import time
from typing import Any

import httpx

from ..common.logs import configure_logging
from ..common.network import free_port, join_address, listen
from ..models import open_model
from ..models.family import Model
from .flags import flag
from .launch import start_mesh
from .settings import ServeSettings, VllmOptions
from .status import print_mesh
from .supervisor import Supervisor

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 10.0


def run(settings: ServeSettings) -> None:
    configure_logging("serve", settings.log_level)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning
            signal.signal(number, signal.default_int_handler)
    try:
        _serve(settings)
    except KeyboardInterrupt:
        log.info("stopped")


def _serve(settings: ServeSettings) -> None:
    listen(settings.host, settings.port).close()
    settings = settings.model_copy(update={"port": settings.port or free_port(settings.host)})
    checkpoint, model = open_model(settings.model, settings.revision)
    backends = _backends(settings, model)
    for name, field in VllmOptions.model_fields.items():
        if name in settings.model_fields_set:
            log.info("%s: %s", flag(name), field.description)
    for shard in checkpoint.shards():
        if checkpoint.on_hub and not (checkpoint.folder / shard).exists():
            log.info("downloading %s of %s", shard, settings.model)
        checkpoint.fetch(shard)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{join_address(host, settings.port)}"
    with Supervisor() as supervisor:
        log.info("starting %s on %d stage(s)", settings.model, len(backends))
        start_mesh(supervisor, settings, checkpoint, model, backends)
        mesh = _wait_until_ready(supervisor, url)
        print_mesh(mesh)
        print(_invitation(url, mesh), flush=True)
        while True:
            time.sleep(0.5)
            supervisor.check()


def _backends(settings: ServeSettings, model: Model) -> list[str]:
    """One per stage."""
    listed = settings.backends
    if len(listed) > 1:
        settings = settings.model_copy(update={"pipeline_parallel_size": len(listed)})
    num_stages = settings.count_stages(model.decoder.num_layers, model.decoder.max_positions)
    return listed if len(listed) > 1 else listed * num_stages


def _wait_until_ready(supervisor: Supervisor, url: str) -> dict[str, Any]:
    """Logs each service's progress. Loading has no time limit, since a service that fails ends its process."""
    started = last_line = time.monotonic()
    seen: set[tuple[int, str]] = set()
    with httpx.Client(base_url=url, trust_env=False, timeout=10) as client:
        while True:
            time.sleep(POLL_S)
            supervisor.check()
            try:
                healthy = client.get("/health").is_success
                mesh: dict[str, Any] = client.get("/v1/mesh").raise_for_status().json()
            except httpx.HTTPError:
                healthy, mesh = False, {"members": [], "unavailable": "the services are starting"}
            now = time.monotonic()
            for member in mesh["members"]:
                if member["state"] != "standby" and (member["pid"], member["state"]) not in seen:
                    seen.add((member["pid"], member["state"]))
                    log.info("%s is %s (%.0f s)", _describe(member), member["state"], now - started)
                    last_line = now
            if healthy and mesh["ready"]:
                return mesh
            if now - last_line > REMINDER_S:
                log.info("not ready yet: %s (%.0f s)", mesh["unavailable"], now - started)
                last_line = now


def _describe(member: dict[str, Any]) -> str:
    if layers := member.get("layers"):
        return f"llm-stage {member['index']} (layers {layers[0]}:{layers[1]}, {member['backend']})"
    return str(member["role"])


def _invitation(url: str, mesh: dict[str, Any]) -> str:
    body: dict[str, Any]
    if mesh["takes_text"]:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "What is a mesh?"}]}
    else:
        route, body = "completions", {"prompt": [1, 2, 3], "return_token_ids": True}
    data = shlex.quote(json.dumps({"model": mesh["model"], **body, "max_tokens": 32}))
    lines = [
        f"\nReady at {url}/v1 (reference at {url}/docs). Ctrl-C stops everything. Try:\n",
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json' \\\n    -d {data}",
    ]
    if mesh["takes_images"]:
        program = shlex.quote(sys.argv[0]) if sys.argv[0].endswith("vlmesh") else "vlmesh"
        lines.append(f"\n  {program} chat --url {url} --image photo.jpg 'What is in this picture?'")
    return "\n".join(lines) + "\n"
