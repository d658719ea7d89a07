"""The scheduler's process: the Scheduler and Membership services."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterator

import grpc
from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..common import rpc
from ..common.load_metrics import load_metrics
from ..common.service import Endpoint, run_together
from ..models import open_model
from ..v1 import membership_pb2 as pb
from ..v1 import membership_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc
from .coordinator import Coordinator
from .members import Peer
from .pipeline import Failure
from .requests import to_sequence
from .settings import SchedulerSettings
from .store import MemoryStore, RedisStore, Store, StoreUnavailableError

log = logging.getLogger(__name__)

_JOINING_ROLES = (pb.ROLE_GATEWAY, pb.ROLE_TOKENIZER, pb.ROLE_VISION_ENCODER, pb.ROLE_LLM_STAGE)


class SchedulerService(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self, coordinator: Coordinator, max_queue_length: int) -> None:
        self._coordinator = coordinator
        self._max_queue_length = max_queue_length
        self._ids = itertools.count(1)

    async def Generate(self, request: scheduler_pb2.GenerateRequest, context: rpc.Context) -> None:
        pipeline = self._coordinator.pipeline
        if pipeline is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self._coordinator.unavailable())
        if len(pipeline.core.waiting) >= self._max_queue_length:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{self._max_queue_length} sequences are waiting")
        async with rpc.refusing_bad_input(context):
            sequence = to_sequence(next(self._ids), request, self._coordinator.model)
        outbox = pipeline.submit(sequence)
        try:
            await context.write(scheduler_pb2.GenerateResponse(index=len(request.output_ids)))
            while True:
                response = await outbox.get()
                if isinstance(response, Failure):
                    await context.abort(response.code, response.message[:500])
                await context.write(response)
                if response.finish_reason:
                    return
        finally:
            pipeline.cancel(sequence)


class MembershipService(membership_pb2_grpc.MembershipServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    async def Join(self, reports: AsyncIterator[pb.Report], context: rpc.Context) -> None:
        reports = aiter(reports)
        status = (await anext(reports, pb.Report())).status
        if refusal := self._refusal(status):
            log.warning("refused a service: %s", refusal)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        peer = Peer(status)
        self._coordinator.join(peer)
        writer = asyncio.create_task(rpc.write_all(context, peer.directives))
        try:
            async for report in reports:
                self._coordinator.on_report(peer, report)
        finally:
            writer.cancel()
            self._coordinator.leave(peer)

    async def Describe(self, request: pb.DescribeRequest, context: rpc.Context) -> pb.Mesh:
        return self._coordinator.describe()

    def _refusal(self, status: pb.Member) -> str:
        model = self._coordinator.model
        if status.role not in _JOINING_ROLES or not status.incarnation or not status.address:
            return "the first report must be a status with a role, an incarnation and an address"
        capacity = status.stage.capacity
        if status.role == pb.ROLE_LLM_STAGE and not (capacity.bytes_per_weight > 0 and capacity.bytes_per_kv_value):
            return "a stage must state its capacity"
        if status.role != pb.ROLE_GATEWAY and status.model_revision != model.revision:
            return f"it has model revision {status.model_revision[:40]!r}, but the mesh serves {model.revision!r}"
        return ""


class _LoadCollector(Collector):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def collect(self) -> Iterator[Metric]:
        return load_metrics("vlmesh_scheduler", self._coordinator.load())


async def _stored_epoch(store: Store) -> int:
    try:
        return (await store.load()).epoch
    except StoreUnavailableError as error:
        log.warning("cannot read from %s; epochs go on from what the stages report: %s", store.name, error)
        return 0


async def run(settings: SchedulerSettings) -> None:
    endpoint = Endpoint(pb.ROLE_SCHEDULER, settings)
    checkpoint, model = await asyncio.to_thread(open_model, settings.model, settings.revision)
    endpoint.member.model_revision = checkpoint.revision
    store: Store = RedisStore(settings.redis_url, settings.mesh_name) if settings.redis_url else MemoryStore()
    coordinator = Coordinator(settings, model, endpoint.member, store, await _stored_epoch(store))
    REGISTRY.register(_LoadCollector(coordinator))
    scheduler = SchedulerService(coordinator, settings.max_queue_length)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, endpoint.server)
    membership_pb2_grpc.add_MembershipServicer_to_server(MembershipService(coordinator), endpoint.server)
    await endpoint.start(pb.STATE_SERVING)
    await run_together(coordinator.run(), coordinator.writer.run())
