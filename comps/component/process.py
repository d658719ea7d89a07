"""A service's process, from its settings to its exit."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import uvloop
from pydantic import ValidationError

from ..common import credentials
from ..common.ending import run_to_the_end
from ..common.errors import VlmeshError
from ..common.settings import ComponentSettings, ServiceSettings
from ..common.tasks import run_together
from ..common.telemetry import tracing
from ..common.telemetry.logs import configure_logging
from ..v1 import membership_pb2 as pb
from ..v1.tokenizer_pb2_grpc import add_TokenizerServicer_to_server
from ..v1.vision_encoder_pb2_grpc import add_VisionEncoderServicer_to_server
from . import channels
from .commit import with_mesh_commit
from .endpoint import Endpoint, serve_calls
from .tls import load_tls

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_ROLES: dict[str, tuple[pb.Role, Callable[[Any, Any], None]]] = {
    "tokenizer": (pb.ROLE_TOKENIZER, add_TokenizerServicer_to_server),
    "vision-encoder": (pb.ROLE_VISION_ENCODER, add_VisionEncoderServicer_to_server),
}


def serve(role: Literal["tokenizer", "vision-encoder"], load: Callable[["Checkpoint"], object]) -> NoReturn:
    """The whole life of a component that only answers calls. Its settings are the VLMESH_* variables.

    `load` runs on a thread, and returns the role's servicer. Its methods must be `async`.
    """
    code, add_servicer = _ROLES[role]

    async def main(settings: ComponentSettings) -> None:
        endpoint = Endpoint(code, settings)
        settings = await with_mesh_commit(settings, settings.scheduler)
        checkpoint = await asyncio.to_thread(_open_checkpoint, role, settings)
        endpoint.member.model_revision = checkpoint.revision
        add_servicer(await asyncio.to_thread(load, checkpoint), endpoint.server)
        await serve_calls(endpoint, settings.scheduler, settings.drain_timeout)

    def run() -> None:
        settings = _read_variables()
        run_service(role, settings, lambda: main(settings))

    run_to_the_end(run)


def _open_checkpoint(role: str, settings: ComponentSettings) -> "Checkpoint":
    from ..models import read_model  # a gateway imports this package too, and opens no model
    from ..models.adapters.config import MERGE_IT
    from ..models.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(settings.model, settings.revision)
    vision = read_model(checkpoint).vision if checkpoint.adapter and role == "vision-encoder" else None
    if vision and vision.is_adapted:
        raise VlmeshError(f"{checkpoint.name} adapts the vision tower, and this encoder gets only its base. {MERGE_IT}")
    return checkpoint


def _read_variables() -> ComponentSettings:
    try:
        return ComponentSettings()
    except ValidationError as error:  # its own text would show the value, which may be a secret
        first = error.errors()[0]
        raise VlmeshError("".join(f"VLMESH_{name}: ".upper() for name in first["loc"][:1]) + first["msg"]) from None


def run_service(name: str, settings: ServiceSettings, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Sets up the token, TLS, logs and traces, and runs `main` until it ends or a signal comes that it does not handle.

    Threads may still be at work then.
    """
    token = settings.mesh_token or credentials.ensure(credentials.MESH_TOKEN)
    channels.use_token(token)
    channels.use_tls(load_tls(settings, token))
    configure_logging(name, settings.log_level, settings.log_format)
    if not settings.mesh_token:
        log.info("using the mesh token in %s", credentials.path_of(credentials.MESH_TOKEN))
    with tracing.exporting(name, settings.otlp_traces_endpoint):
        work = main()  # before the handlers, which would put a signal off until its imports are done
        loop = uvloop.new_event_loop()
        asyncio.set_event_loop(loop)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.run_until_complete(run_together(work, stop.wait()))
