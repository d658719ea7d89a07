"""The scheduler's process: the Scheduler and Membership services."""

import asyncio
import gc
import itertools
import logging
from collections.abc import AsyncIterator, Iterator

import grpc
from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..common.memory_budget import MemoryBudget, OverloadError
from ..common.rpc.versions import VERSION
from ..common.tasks import run_together
from ..common.telemetry.load_metrics import load_metrics
from ..component import channels
from ..component.endpoint import Endpoint, drain_on_sigterm
from ..models import open_model
from ..models.spec import DecoderSpec
from ..planning.planner import count_stages
from ..v1 import membership_pb2 as pb
from ..v1 import membership_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc
from .cluster.adapters import AdapterUnavailableError, digest_to_apply
from .cluster.features import why_unfit
from .cluster.members import Peer, compare_checksums
from .leadership import Leadership
from .revision import revision_to_serve
from .runtime.admission import holding_memory
from .runtime.coordinator import Coordinator
from .runtime.limits import image_form
from .runtime.pipeline import Failure
from .runtime.requests import fills_context, to_sequence
from .settings import SchedulerSettings

log = logging.getLogger(__name__)


class SchedulerService(scheduler_pb2_grpc.SchedulerServicer, membership_pb2_grpc.MembershipServicer, Collector):
    def __init__(self, leadership: Leadership, max_queue_length: int, budget: MemoryBudget) -> None:
        self._leadership = leadership
        self._max_queue_length = max_queue_length
        self._budget = budget
        self._ids = itertools.count(1)
        self._checksums: dict[str, int] = {}

    async def Generate(self, request: scheduler_pb2.GenerateRequest, context: channels.Context) -> None:
        try:
            async with channels.refusing_bad_input(context):
                with holding_memory(self._budget, request):
                    if request.rules.grammar and (pipeline := (await self._leading(context)).pipeline):
                        await pipeline.grammars.compile(request.rules.grammar)
                    await self._generate(request, context)
        except OverloadError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except AdapterUnavailableError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _generate(self, request: scheduler_pb2.GenerateRequest, context: channels.Context) -> None:
        coordinator = await self._leading(context)
        pipeline = coordinator.pipeline
        if pipeline is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, coordinator.unavailable())
        if pipeline.batcher.num_waiting >= self._max_queue_length and not request.resumed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{self._max_queue_length} sequences are waiting")
        queued = scheduler_pb2.GenerateResponse(index=len(request.output_ids), version=VERSION, limits_tokens=True)
        if request.adapter:
            request.adapter_digest = digest_to_apply(request.adapter, request.adapter_digest, pipeline.plan.statuses)
            queued.adapter_digest = request.adapter_digest
        if fills_context(request, coordinator.model):
            await context.write(queued)
            await context.write(
                scheduler_pb2.GenerateResponse(index=queued.index, finish_reason="FINISH_REASON_LENGTH")
            )
            return
        plan = pipeline.plan
        sequence = to_sequence(next(self._ids), request, coordinator.model, plan.features[-1], image_form(plan))
        gateway = coordinator.gateway(request.feed.incarnation)
        outbox = pipeline.submit(sequence, gateway, request.feed)
        try:
            queued.fed = bool(gateway)
            if gateway and request.feed.wants_activity:
                queued.activity = scheduler_pb2.ACTIVITY_WAITING
            await context.write(queued)
            while True:
                response = await outbox.get()
                if isinstance(response, Failure):
                    await context.abort(response.code, response.message[:500])
                if not gateway:
                    await context.write(response)
                if response.finish_reason:
                    return
        finally:
            pipeline.cancel(sequence)

    async def Watch(self, request: pb.WatchRequest, context: channels.Context) -> None:
        pulse = None
        while True:
            pulse = await self._leadership.next_pulse(pulse)
            await context.write(pulse)

    async def Join(self, reports: AsyncIterator[pb.Report], context: channels.Context) -> None:
        reports = aiter(reports)
        peer = Peer((await anext(reports, pb.Report())).status)
        coordinator = await self._leading(context)
        refusal = _refusal(peer.status, coordinator.model, coordinator.spec)
        refusal = refusal or compare_checksums(self._checksums, peer, peer.status)

        async def listen() -> None:
            nonlocal refusal
            async for report in reports:
                if report.HasField("status") and (refusal := compare_checksums(self._checksums, peer, report.status)):
                    return
                coordinator.on_report(peer, report)

        if not refusal:
            coordinator.join(peer)
            try:
                await run_together(listen(), channels.write_all(context, peer.directives), peer.expelled.wait())
            finally:
                coordinator.leave(peer)
        if refusal:
            log.warning("refused a service: %s", refusal)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)

    async def Describe(self, request: pb.DescribeRequest, context: channels.Context) -> pb.Mesh:
        return (await self._leading(context)).describe()

    def collect(self) -> Iterator[Metric]:
        coordinator = self._leadership.coordinator
        return load_metrics("vlmesh_scheduler", coordinator.load() if coordinator else pb.Load())

    async def _leading(self, context: channels.Context) -> Coordinator:
        if self._leadership.coordinator is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this scheduler does not lead")
        return self._leadership.coordinator


def _refusal(status: pb.Member, model: pb.Model, spec: DecoderSpec) -> str:
    if not (status.role and status.role in pb.Role.values() and status.incarnation and status.address):
        return "the first report must be a status with a role, an incarnation and an address"
    capacity = status.stage.capacity
    if status.role == pb.ROLE_LLM_STAGE and not (capacity.bytes_per_weight > 0 and capacity.bytes_per_kv_value):
        return "a stage must state its capacity"
    if status.role != pb.ROLE_GATEWAY and status.model_revision != model.revision:
        return f"it has model revision {status.model_revision[:40]!r}, but the mesh serves {model.revision!r}"
    return why_unfit(spec, status.stage) if status.role == pb.ROLE_LLM_STAGE else ""


async def run(settings: SchedulerSettings) -> None:
    endpoint = Endpoint(pb.ROLE_SCHEDULER, settings)
    checkpoint, model = await asyncio.to_thread(open_model, settings.model, await revision_to_serve(settings))
    count_stages(model.decoder, settings)
    endpoint.member.model_revision = checkpoint.revision
    leadership = Leadership(endpoint, settings)
    service = SchedulerService(leadership, settings.max_queue_length, MemoryBudget(settings.max_request_memory))
    REGISTRY.register(service)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(service, endpoint.server)
    membership_pb2_grpc.add_MembershipServicer_to_server(service, endpoint.server)
    gc.freeze()  # a full collection would otherwise walk all modules, and hold up a step for tens of milliseconds
    await endpoint.start(pb.STATE_STANDBY)
    # Gateways hold all that a sequence needs, so a scheduler drains by handing over the lease.
    await run_together(leadership.run(model), drain_on_sigterm(lambda: asyncio.sleep(0), settings.drain_timeout))
    await leadership.resign()
