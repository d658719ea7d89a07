"""`vlmesh serve`: checks the flags against the model, downloads it, and supervises the mesh."""

import json
import logging
import secrets
import shlex
import sys
import time
from pathlib import Path

import httpx2

from ...common import credentials
from ...common.rpc.network import free_port, join_address, listen
from ...common.settings import SCHEDULER_PORT
from ...common.telemetry.logs import configure_logging
from ...gateway.http.https import certified_host, server_context
from ...llm_stage.capacity import check_tensor_parallel_size
from ...models import open_model
from ...models.adapters import Adapter
from ...models.adapters.served import open_adapters
from ...models.checkpoint import Checkpoint
from ...models.family import Model
from ...models.files import hub
from ...models.tokenization.tokenizer_files import check_tokenizer_files
from ...tokenizer.template import find_templates
from ..client import Json
from ..flags import flag
from ..local import nodes
from ..local.launch import check_redis, start_mesh
from ..local.layout import Planner
from ..local.placement import (
    EncoderPlacement,
    Machine,
    StagePlacement,
    place,
    place_spares,
    require_runtimes,
    served_vision,
)
from ..local.private import stop_after_parent
from ..local.supervisor import Supervisor, until_interrupted
from ..settings import ServeSettings, VllmOptions
from .status import format_size, print_mesh

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 10.0


@until_interrupted()
def run(settings: ServeSettings) -> None:
    configure_logging("serve", settings.log_level, settings.log_format)
    settings = settings.between_hosts() if settings.nnodes > 1 else settings
    if settings.parent_pid:
        stop_after_parent(settings.parent_pid)
    with listen(settings.host, settings.port) as probe:
        port = probe.getsockname()[1]
    if certfile := settings.ssl_certfile:
        server_context(certfile, settings.ssl_keyfile)  # a mistake shows before the download
    checkpoint, model = open_model(settings.model, settings.revision)
    if not settings.skip_tokenizer_init:
        check_tokenizer_files(checkpoint, model)
    adapters, model = open_adapters(settings.lora_modules, checkpoint, model)
    _warn_of_adapters(settings, adapters, checkpoint, model)
    machine = Machine.detect(settings)
    stages, encoder = _placements(settings, model, machine)
    spares = place_spares(settings, settings.spare_stages, machine, stages, encoder)
    if settings.redis_url:
        check_redis(settings.redis_url, settings.mesh_name)
    for name, field in VllmOptions.model_fields.items():
        if name in settings.model_fields_set:
            log.info("%s: %s", flag(name), field.description)
    require_runtimes(stages, encoder)
    if settings.nnodes == 1:  # else each service downloads only what it needs
        _download(checkpoint.bare)
    first_port = settings.scheduler_port or (SCHEDULER_PORT if settings.nnodes > 1 else None)
    ports = [first_port + n if first_port else free_port() for n in range(1 + settings.standby_schedulers)]
    token = settings.mesh_token or secrets.token_hex(24)
    key = settings.key_on(settings.host)
    running = settings.model_copy(update={"port": port, "mesh_token": token, "api_key": key})
    url, shown_url = _urls(settings, port)
    with Supervisor() as supervisor:
        num_stages = len(stages) * settings.nnodes
        log.info("starting %s on %d stage(s)", settings.model, num_stages)
        start_mesh(supervisor, running, checkpoint, stages, encoder, spares, ports)
        if settings.nnodes > 1:
            command = nodes.join_command(settings, checkpoint, ports, num_stages)
            print(nodes.invitation(settings, token, command, supervisor.resources), flush=True)
        mesh = _wait_until_ready(supervisor, url, key)
        print_mesh(mesh)
        print(_invitation(shown_url, mesh, _key_for_shell(settings, key), certfile), flush=True)
        supervisor.watch(2 * settings.failure_timeout)


def _warn_of_adapters(
    settings: ServeSettings, adapters: dict[str, Adapter], checkpoint: Checkpoint, model: Model
) -> None:
    if settings.enable_lora and not settings.lora_modules:
        log.warning("--enable-lora: adapters cannot be added at run time, and --lora-modules names none")
    if settings.chat_template or settings.skip_tokenizer_init:
        return
    for name in settings.lora_modules:
        both = checkpoint, checkpoint.bare.with_adapter(adapters[name])
        served, own = (find_templates(each, None, model.vision is not None) for each in both)
        if own != served:
            log.warning(
                "the adapter %s has another chat template than the model, whose template all requests get. "
                "To use its own, serve its folder as the model, or give --chat-template",
                name,
            )


def _urls(settings: ServeSettings, port: int) -> tuple[str, str]:
    """The gateway's, for `serve` itself and for clients, which check a certificate's names."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme, name = ("https", certified_host(settings.ssl_certfile, host)) if settings.ssl_certfile else ("http", host)
    return f"{scheme}://{join_address(host, port)}", f"{scheme}://{join_address(name, port)}"


def _placements(
    settings: ServeSettings, model: Model, machine: Machine
) -> tuple[list[StagePlacement], EncoderPlacement | None]:
    """This host's stages and encoder. Other hosts' memory is known only once they join, so the scheduler checks it."""
    if settings.nnodes > 1:
        check_tensor_parallel_size(model.decoder, settings.tensor_parallel_size)
        backends = [settings.backend] * (nodes.count_stages(settings, model.decoder) // settings.nnodes)
        return place(settings, machine, backends, served_vision(settings, model), model)
    planner = Planner(settings, model, machine)
    layout = planner.plan()
    planner.check_devices(layout)
    if layout.note:
        log.info("%s", layout.note)
    return layout.stages, layout.encoder


def _download(checkpoint: Checkpoint) -> None:
    missing = [shard for shard in checkpoint.shards() if not (checkpoint.folder / shard).exists()]
    if missing and checkpoint.on_hub:
        size = hub.listed_bytes(checkpoint.name, checkpoint.revision, missing)
        amount = f", {format_size(size)} in all" if size else ""
        log.info("downloading %d weight file(s) of %s%s", len(missing), checkpoint.name, amount)
    for shard in missing:
        checkpoint.fetch(shard)


def _wait_until_ready(supervisor: Supervisor, url: str, api_key: str | None) -> Json:
    """Logs each service's progress. Loading has no time limit, since a service that fails ends its process."""
    started = last_line = time.monotonic()
    seen: set[tuple[int, str]] = set()
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # It is our own child at our own address, which its certificate need not name.
    with httpx2.Client(base_url=url, headers=headers, trust_env=False, verify=False, timeout=10) as client:
        while True:
            time.sleep(POLL_S)
            supervisor.check()
            try:
                healthy = client.get("/health").is_success
                mesh: Json = client.get("/v1/mesh").raise_for_status().json()
            except httpx2.HTTPError:
                healthy, mesh = False, {"members": [], "unavailable": "the services are starting"}
            now = time.monotonic()
            for member in mesh["members"]:
                if member["state"] != "standby" and (member["pid"], member["state"]) not in seen:
                    seen.add((member["pid"], member["state"]))
                    log.info("%s is %s (%.0f s)", _describe(member), member["state"], now - started)
                    last_line = now
            services = {child.process.pid for child in supervisor.children if child.name != "redis"}
            if healthy and mesh["ready"] and services <= {member["pid"] for member in mesh["members"]}:
                return mesh
            if now - last_line > REMINDER_S:
                log.info("not ready yet: %s (%.0f s)", mesh["unavailable"] or "standbys are starting", now - started)
                last_line = now


def _describe(member: Json) -> str:
    if layers := member.get("layers"):
        return f"llm-stage {member['index']} (layers {layers[0]}:{layers[1]}, {member['backend']})"
    return str(member["role"])


def _key_for_shell(settings: ServeSettings, key: str | None) -> str | None:
    if settings.api_key:
        return "$VLMESH_API_KEY"
    return key and f"$(cat {shlex.quote(str(credentials.path_of(credentials.API_KEY)))})"


def _invitation(url: str, mesh: Json, key: str | None, certfile: Path | None) -> str:
    body: Json
    if mesh["takes_text"]:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "What is a mesh?"}]}
    else:
        route, body = "completions", {"prompt": [1, 2, 3], "return_token_ids": True}
    data = shlex.quote(json.dumps({"model": mesh["model"], **body, "max_tokens": 32}))
    header = f' -H "Authorization: Bearer {key}"' if key else ""
    trust = f" --cacert {shlex.quote(str(certfile))}" if certfile else ""
    lines = [
        f"\nReady at {url}/v1 (reference at {url}/docs). Ctrl-C stops everything. Try:\n",
        f"  curl {url}/v1/{route}{trust}{header} -H 'Content-Type: application/json' \\\n    -d {data}",
    ]
    if mesh["takes_images"]:
        program = shlex.quote(sys.argv[0]) if sys.argv[0].endswith("vlmesh") else "vlmesh"
        lines.append(f"\n  {program} chat --url {url}{trust} --image photo.jpg 'What is in this picture?'")
    return "\n".join(lines) + "\n"
