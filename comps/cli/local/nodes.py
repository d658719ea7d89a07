"""What `serve --nnodes` tells the user about the other hosts."""

import contextlib
import json
import os
import shlex
import tempfile

from ...common.errors import VlmeshError
from ...common.rpc.network import join_address, reachable_host
from ...common.settings import TlsOptions
from ...llm_stage.settings import StageOptions
from ...models.checkpoint import Checkpoint
from ...models.spec import DecoderSpec
from ...planning import planner
from ..flags import flag
from ..settings import ServeSettings


def count_stages(settings: ServeSettings, spec: DecoderSpec) -> int:
    """Of the whole mesh. The default is one per host."""
    if len(settings.backends) > 1 or settings.memory:
        raise VlmeshError("with --nnodes each host reports its own memory, and --backend takes one name")
    if not settings.pipeline_parallel_size and not settings.layer_split:
        settings = settings.model_copy(update={"pipeline_parallel_size": settings.nnodes})
    num_stages = planner.count_stages(spec, settings)
    if num_stages % settings.nnodes:
        raise VlmeshError(f"{num_stages} stages cannot be shared equally by --nnodes {settings.nnodes}")
    return num_stages


def join_command(settings: ServeSettings, checkpoint: Checkpoint, ports: list[int], num_stages: int) -> str:
    listening = "0.0.0.0" if settings.host in ("127.0.0.1", "localhost", "::1") else settings.host
    address = ",".join(join_address(settings.advertise_host or reachable_host(listening), port) for port in ports)
    own = checkpoint.parts[0]
    model = [own.name if own.on_hub else own.folder.absolute()]
    model += ["--revision", checkpoint.revision] if checkpoint.is_pinned else []
    words = ["vlmesh", "join", *model, "--scheduler", address, "--stages", num_stages // settings.nnodes]
    for name in (*StageOptions.model_fields, "dtype", "backend", "device", "log_format", *TlsOptions.model_fields):
        value = getattr(settings, name)
        if name == "lora_modules":
            words += [word for entry in value.items() for word in (flag(name), _adapter_word(*entry))]
        elif name in settings.model_fields_set and value is not None and value is not False:
            words += [flag(name)] if value is True else [flag(name), value]
    return shlex.join(map(str, words))


def _adapter_word(name: str, path: str) -> str:
    path = os.path.abspath(path) if os.path.exists(path) else path
    return json.dumps({"name": name, "path": path}) if "=" in name or name[0] in "{[" else f"{name}={path}"


def invitation(settings: ServeSettings, token: str, command: str, resources: contextlib.ExitStack) -> str:
    """The token is never printed, since output ends up in logs. A new one is in a private file while serve runs."""
    source = "the value that it has here"
    if not settings.mesh_token:
        file = resources.enter_context(tempfile.NamedTemporaryFile("w", prefix="vlmesh-token-"))  # noqa: SIM115
        print(token, end="", file=file, flush=True)
        source = f"the content of {file.name}"
    return (
        f"\nWaiting for {settings.nnodes - 1} other host(s). On each, export VLMESH_MESH_TOKEN with {source}\n"
        f"and run:\n\n  {command}\n"
    )
