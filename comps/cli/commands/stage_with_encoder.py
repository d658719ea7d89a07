"""`vlmesh stage-with-encoder`: stage 0 and an encoder in one container, since Kubernetes gives a GPU to only one."""

import os
import sys
from typing import Any

from ...common.devices import select_gpus
from ...common.errors import VlmeshError
from ...common.roles import FAILURE_TIMEOUT_S
from ...common.settings import Settings
from ...common.telemetry.logs import configure_logging
from ...llm_stage.settings import StageSettings
from ...models import open_model
from ...models.adapters.served import open_adapters
from ...models.family import Model
from ...vision_encoder.layouts import with_kwargs
from ...vision_encoder.settings import EncoderSettings
from ..flags import as_variables
from ..local.placement import Machine, place
from ..local.supervisor import Supervisor, until_interrupted
from ..settings import JoinSettings, PairSettings


def share(settings: PairSettings, model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stage's settings and the encoder's. The stage gets the memory that `vlmesh plan` leaves it."""
    given = settings.model_dump()
    options = JoinSettings(**_only(JoinSettings, given))
    machine = Machine.detect(options)
    if machine.gpus:
        machine = Machine(select_gpus(settings, settings.tensor_parallel_size))
    vision = model.vision and with_kwargs(model.vision, settings.mm_processor_kwargs)
    (stage,), encoder = place(options, machine, [settings.backend], vision, model)
    assert encoder is not None
    memory = {"memory": settings.memory} if settings.memory else {}
    ports = {"port": settings.encoder_port, "metrics_port": settings.encoder_metrics_port}
    return _only(StageSettings, given | stage.flags | memory), _only(EncoderSettings, given | encoder.flags | ports)


def _only(kind: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in kind.model_fields and value is not None}


def run(settings: PairSettings) -> None:
    configure_logging("stage-with-encoder", settings.log_level, settings.log_format)
    with until_interrupted():
        _, model = open_adapters(settings.lora_modules, *open_model(settings.model, settings.revision))
        if model.vision is None:
            raise VlmeshError(f"{settings.model} is a text model, so it needs no encoder; run llm-stage")
        with Supervisor() as supervisor:
            for role, values in zip(("llm-stage", "vision-encoder"), share(settings, model), strict=True):
                environment = {**os.environ, **as_variables(values)}
                supervisor.start(role, [sys.executable, "-P", "-m", "vlmesh", role], environment)
            supervisor.watch(2 * FAILURE_TIMEOUT_S, give_up_on_errors=True)
