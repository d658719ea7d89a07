"""The routes that tell how the gateway and the mesh are."""

import contextlib
from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from .. import __version__
from ..common.roles import role_name, state_name
from ..v1 import membership_pb2 as pb
from . import metrics
from .dialects.shared.dialect import Routes
from .errors import ApiError


class MonitoringRoutes(Routes):
    def add_to(self, router: APIRouter) -> None:
        router.get("/v1/mesh")(self.mesh)
        router.get("/health")(self.health)
        router.get("/live")(self.live)
        router.get("/version")(self.version)
        router.get("/metrics")(self.metrics)

    async def mesh(self) -> dict[str, Any]:
        """Lists every service, with the stages' layers and the load of encoders and scheduler."""
        mesh = await self._upstream.describe()
        return _mesh_json(mesh, (self._settings.served_model_name or [mesh.model.name])[0])

    async def health(self, recovering: Literal["ok"] | None = None) -> Response:
        """An empty 200 if a request can be served; else a 503 that names what is missing.

        With `recovering=ok`, for load balancers: also 200 through an outage that no other gateway is spared.
        """
        if not (recovering and await self._upstream.is_worth_waiting_at()):
            self._upstream.check_serving()
        return Response()

    async def live(self) -> Response:
        """An empty 200 for as long as the process runs."""
        return Response()

    async def version(self) -> dict[str, str]:
        """The gateway's version."""
        return {"version": __version__}

    async def metrics(self) -> Response:
        """Prometheus metrics of the gateway, and a summary of the mesh."""
        mesh = None
        with contextlib.suppress(ApiError):
            mesh = await self._upstream.describe()
        return Response(metrics.exposition(mesh), media_type=CONTENT_TYPE_LATEST)


def _mesh_json(mesh: pb.Mesh, model_name: str) -> dict[str, Any]:
    return {
        "model": model_name,
        "revision": mesh.model.revision,
        "max_model_len": mesh.model.max_model_len,
        "takes_text": mesh.model.takes_text,
        "takes_images": mesh.model.takes_images,
        "adapters": [
            {"name": adapter.name, "digest": adapter.digest or None, "unavailable": adapter.unavailable or None}
            for adapter in mesh.adapters
        ],
        "ready": not mesh.unavailable,
        "unavailable": mesh.unavailable or None,
        "epoch": mesh.epoch,
        "recovery_timeout": mesh.recovery_timeout_s,
        "store": mesh.store,
        "steps_in_flight": mesh.steps_in_flight,
        "load": {field.name: getattr(mesh.load, field.name) for field in pb.Load.DESCRIPTOR.fields},
        "members": [_member(member) for member in mesh.members],
    }


def _member(member: pb.Member) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "role": role_name(member.role),
        "state": state_name(member.state),
        "pid": member.pid,
        "address": member.address,
        "metrics_address": member.metrics_address,
        "incarnation": member.incarnation,
        "version": member.version,
    }
    if member.role == pb.ROLE_LLM_STAGE:
        stage, placed = member.stage, member.stage.HasField("layers")
        entry |= {
            "index": stage.index if placed else None,
            "layers": [stage.layers.first, stage.layers.end] if placed else None,
            "backend": stage.backend,
            "devices": list(stage.devices),
            "memory_bytes": stage.capacity.memory_bytes * stage.capacity.num_ranks,
            "weight_bytes": stage.weight_bytes,
            "kv_cache_bytes": stage.kv_cache_bytes,
            "busy_seconds": stage.busy_seconds,
            "fallbacks": list(stage.fallbacks),
            "adapters": dict(sorted(stage.adapters.items())),
        }
    if member.HasField("encoder"):
        entry |= {field.name: getattr(member.encoder, field.name) for field in pb.EncoderLoad.DESCRIPTOR.fields}
    return entry
