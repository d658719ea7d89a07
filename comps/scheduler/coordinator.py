"""Turns the members into a plan, and the plan into a running pipeline."""

import asyncio
import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from ..common.errors import VlmeshError
from ..common.member import role_name, state_name
from ..models.family import Model
from ..models.footprint import BLOCK_SIZE
from ..v1 import membership_pb2 as pb
from ..v1 import tensor_pb2
from .core import Core, Counters, Limits
from .members import Peer, choose_stages
from .pipeline import Pipeline
from .planner import count_lanes, max_pool_blocks, plan_layers
from .settings import SchedulerSettings
from .store import Snapshot, Store, StoreWriter

log = logging.getLogger(__name__)

MAX_IMAGE_ROWS = 16384

_WIRE_DTYPES = {
    "auto": tensor_pb2.DTYPE_FLOAT32,
    "float32": tensor_pb2.DTYPE_FLOAT32,
    "bfloat16": tensor_pb2.DTYPE_BFLOAT16,
    "float16": tensor_pb2.DTYPE_FLOAT16,
}
_REQUEST_ORDER = [pb.ROLE_GATEWAY, pb.ROLE_VISION_ENCODER, pb.ROLE_TOKENIZER, pb.ROLE_SCHEDULER, pb.ROLE_LLM_STAGE]


@dataclass(frozen=True)
class Plan:
    epoch: int
    stages: list[Peer]
    layers: list[range]


class Coordinator:
    """Events only note what happened and wake `run`, which decides what follows."""

    def __init__(
        self, settings: SchedulerSettings, model: Model, own_status: pb.Member, store: Store, stored_epoch: int
    ) -> None:
        self._settings = settings
        self._spec = model.decoder
        self._num_stages = settings.count_stages(self._spec.num_layers, self._spec.max_positions)
        self._own_status = own_status
        self._store_name = store.name
        self.writer = StoreWriter(store)
        self.model = pb.Model(
            name=settings.model,
            revision=own_status.model_revision,
            max_model_len=settings.max_model_len or self._spec.max_positions,
            vocab_size=self._spec.vocab_size,
            stop_token_ids=model.stop_token_ids,
            takes_images=model.vision is not None and not settings.skip_tokenizer_init,
            takes_text=not settings.skip_tokenizer_init,
        )
        self.pipeline: Pipeline | None = None
        self._peers: list[Peer] = []
        self._plan: Plan | None = None
        self._epoch = stored_epoch
        self._last_failure = ""
        self._counters = Counters()
        self._changed = asyncio.Event()
        self._changed.set()

    def join(self, peer: Peer) -> None:
        for earlier in [other for other in self._peers if other.status.incarnation == peer.status.incarnation]:
            self.leave(earlier)
        self._peers.append(peer)
        log.debug("%s joined", peer)
        self._changed.set()

    def leave(self, peer: Peer) -> None:
        if peer in self._peers:
            self._peers.remove(peer)
            if self._plan and peer in self._plan.stages:
                self._end_epoch(f"stage {self._plan.stages.index(peer)} at {peer.status.address} was lost")
            self._changed.set()

    def on_report(self, peer: Peer, report: pb.Report) -> None:
        kind = report.WhichOneof("kind")
        if kind == "status":
            before, peer.status = peer.status, report.status
            if (before.state, before.stage.epoch) != (peer.status.state, peer.status.stage.epoch):
                self._changed.set()
        elif self._plan is None or peer not in self._plan.stages:
            return
        elif kind == "result" and self.pipeline:
            self.pipeline.on_result(report.result)
        elif kind == "prefetched" and self.pipeline:
            self.pipeline.on_prefetched(report.prefetched)
        elif kind == "link_failure" and report.link_failure.epoch == self._plan.epoch:
            index = self._plan.stages.index(peer)
            self._end_epoch(f"stage {index + 1} is cut off: stage {index} {report.link_failure.error}")

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._plan is None:
                self._make_plan()
            if self._plan and self.pipeline is None and not self._loading(self._plan):
                self._start_pipeline(self._plan)
            self._publish()

    def unavailable(self) -> str:
        """Why the pipeline takes no sequences, or "" if it does."""
        if self.pipeline:
            return ""
        cause = f"{self._last_failure}; " if self._last_failure else ""
        if self._plan:
            return f"{cause}waiting for stage {', '.join(map(str, self._loading(self._plan)))} to load"
        joined = sum(peer.status.role == pb.ROLE_LLM_STAGE for peer in self._peers)
        return f"{cause}{joined} of {self._num_stages} stages have joined"

    def describe(self) -> pb.Mesh:
        stages = self._plan.stages if self._plan else []
        peers = stages + [peer for peer in self._peers if peer not in stages]
        members = [self._own_status, *(peer.status for peer in peers)]
        return pb.Mesh(
            epoch=self._epoch,
            unavailable=self.unavailable() or self._missing_service(),
            model=self.model,
            members=sorted(members, key=lambda member: _REQUEST_ORDER.index(member.role)),
            load=self.load(),
            store=self._store_name,
            steps_in_flight=self.pipeline.core.limits.steps_in_flight if self.pipeline else 0,
        )

    def load(self) -> pb.Load:
        load = pb.Load(**dataclasses.asdict(self._counters))
        if pipeline := self.pipeline:
            core = pipeline.core
            load.num_running, load.num_waiting = len(core.running), len(core.waiting)
            load.num_blocks, load.num_used_blocks = core.pool.num_blocks, core.pool.num_blocks - core.pool.num_free
            load.num_pinned_images = len(core.pins)
        return load

    def _missing_service(self) -> str:
        serving = {peer.status.role for peer in self._peers if peer.status.state == pb.STATE_SERVING}
        for role, needed in (
            (pb.ROLE_TOKENIZER, self.model.takes_text),
            (pb.ROLE_VISION_ENCODER, self.model.takes_images),
        ):
            if needed and role not in serving:
                return f"no {role_name(role)} is serving"
        return ""

    def _make_plan(self) -> None:
        stages = choose_stages(self._peers, self._num_stages)
        if stages is None:
            return
        layers, workload = plan_layers(self._spec, [peer.status.stage.capacity for peer in stages], self._settings)
        self._epoch = 1 + max(self._epoch, *(peer.status.stage.epoch for peer in self._peers))
        self._plan = Plan(self._epoch, stages, layers)
        max_len = self._settings.max_model_len or self._spec.max_positions
        for index, peer in enumerate(stages):
            assignment = pb.Assignment(
                epoch=self._epoch,
                index=index,
                layers=pb.LayerRange(first=layers[index].start, end=layers[index].stop),
                next_address=stages[index + 1].status.address if index + 1 < len(stages) else "",
                block_size=BLOCK_SIZE,
                wire_dtype=_WIRE_DTYPES[self._settings.dtype],
                max_model_len=max_len,
                max_num_blocks=max_pool_blocks(self._spec, self._settings),
                workload=workload,
            )
            peer.send(pb.Directive(assignment=assignment))
        for peer in self._peers:
            if peer.status.role == pb.ROLE_LLM_STAGE and peer not in stages:
                peer.send(pb.Directive(assignment=pb.Assignment(epoch=self._epoch)))
        log.info("epoch %d: layers %s", self._epoch, ", ".join(f"{r.start}:{r.stop}" for r in layers))

    @staticmethod
    def _loading(plan: Plan) -> list[int]:
        return [
            index
            for index, peer in enumerate(plan.stages)
            if (peer.status.state, peer.status.stage.epoch) != (pb.STATE_SERVING, plan.epoch)
        ]

    def _start_pipeline(self, plan: Plan) -> None:
        settings, statuses = self._settings, [peer.status.stage for peer in plan.stages]
        num_blocks = min(status.num_blocks for status in statuses)
        room = num_blocks * BLOCK_SIZE
        if settings.max_model_len and settings.max_model_len > room:
            raise VlmeshError(
                f"--max-model-len {settings.max_model_len} does not fit: the KV cache holds {room} tokens; "
                "lower it or raise --kv-cache-memory"
            )
        self.model.max_model_len = settings.max_model_len or min(self._spec.max_positions, room)
        limits = Limits(
            num_blocks,
            BLOCK_SIZE,
            settings.max_num_seqs,
            settings.max_num_batched_tokens,
            settings.steps_in_flight or count_lanes(statuses),
            MAX_IMAGE_ROWS,
            settings.enable_prefix_caching,
        )
        self.pipeline = Pipeline(
            plan.epoch,
            Core(limits, self._counters),
            plan.stages[0],
            lambda error: self._end_epoch(f"stage 0 is cut off: the scheduler {error}"),
        )
        self._last_failure = ""
        log.info(
            "serving: context %d tokens (the model's limit is %d), KV cache %d tokens, %d step(s) in flight",
            self.model.max_model_len,
            self._spec.max_positions,
            room,
            limits.steps_in_flight,
        )

    def _end_epoch(self, reason: str) -> None:
        log.warning("epoch %d ends: %s", self._epoch, reason)
        if self.pipeline:
            self.pipeline.close(reason)
        self._plan, self.pipeline, self._last_failure = None, None, reason
        self._changed.set()

    def _publish(self) -> None:
        mesh = self.describe()
        for peer in self._peers:
            if peer.status.role == pb.ROLE_GATEWAY:
                peer.send(pb.Directive(mesh=mesh))
        members = {
            member.incarnation: {
                "role": role_name(member.role),
                "state": state_name(member.state),
                "address": member.address,
                "pid": member.pid,
            }
            for member in mesh.members
        }
        self.writer.put(Snapshot(self._epoch, members, self._stored_plan()))

    def _stored_plan(self) -> dict[str, Any] | None:
        if self._plan is None:
            return None
        stages = [
            {"incarnation": peer.status.incarnation, "layers": [layers.start, layers.stop]}
            for peer, layers in zip(self._plan.stages, self._plan.layers, strict=True)
        ]
        return {"model": self.model.name, "revision": self.model.revision, "block_size": BLOCK_SIZE, "stages": stages}
