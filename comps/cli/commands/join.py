"""`vlmesh join`: runs this machine's stages for a mesh whose scheduler is elsewhere."""

import logging

from ...common.roles import FAILURE_TIMEOUT_S
from ...common.rpc.network import address_facing
from ...common.telemetry.logs import configure_logging
from ...models import open_model
from ...models.adapters.served import open_adapters
from ..local.launch import Launcher
from ..local.placement import Machine, place, require_runtimes
from ..local.supervisor import Supervisor, until_interrupted
from ..settings import JoinSettings

log = logging.getLogger(__name__)


def run(settings: JoinSettings) -> None:
    configure_logging("join", settings.log_level, settings.log_format)
    with until_interrupted():
        host = settings.host or address_facing(settings.scheduler.partition(",")[0])
        checkpoint, model = open_model(settings.model, settings.revision)
        _, model = open_adapters(settings.lora_modules, checkpoint, model)
        stages, _ = place(settings, Machine.detect(settings), [settings.backend] * settings.stages, None, model)
        require_runtimes(stages, None)
        with Supervisor() as supervisor:
            launcher = Launcher(supervisor, checkpoint, settings.between_hosts().model_dump() | {"host": host})
            for number, stage in enumerate(stages):
                launcher.start("llm-stage", f"llm-stage {number} of this host", **stage.flags)
            log.info("%d stage(s) on %s are joining %s; Ctrl-C stops them", len(stages), host, settings.scheduler)
            supervisor.watch(2 * FAILURE_TIMEOUT_S, give_up_on_errors=True)
