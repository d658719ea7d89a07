"""Turns the members into a plan, and the plan into a running pipeline, for as long as this scheduler leads."""

import asyncio
import logging
from typing import Any

from ...common.roles import BEATS_PER_TIMEOUT, quick_beat_s, role_name, state_name
from ...common.tasks import run_together, until_beat
from ...models.family import Model
from ...planning.planner import NoRoomError, count_stages
from ...v1 import membership_pb2 as pb
from ..cluster.adapters import common_offer, describe_adapters
from ..cluster.members import RECEIVER_SCORE, SENDER_SCORE, Peer, choose_stages
from ..cluster.plan import Plan
from ..cluster.standbys import Standbys
from ..cluster.succession import Succession
from ..cluster.watchdog import Watchdog
from ..core.counters import Counters
from ..redis_url import redis_address
from ..settings import SchedulerSettings
from ..store import Snapshot
from .freezes import FROZEN_TICKS, FreezeWatch
from .limits import describe_model, narrow_model
from .load import measure_load
from .pipeline import Pipeline

log = logging.getLogger(__name__)

LEAST_RECOVERY_TIMEOUT_S = 120.0
LOADS_PER_RECOVERY_TIMEOUT = 5
REJOIN_S = 4.0  # for the last leader's stages, which look for a new one every second

_REQUEST_ORDER = [pb.ROLE_GATEWAY, pb.ROLE_VISION_ENCODER, pb.ROLE_TOKENIZER, pb.ROLE_SCHEDULER, pb.ROLE_LLM_STAGE]


class Coordinator:
    """Events only note what happened and wake `run`, which decides what follows."""

    def __init__(
        self,
        settings: SchedulerSettings,
        model: Model,
        own_status: pb.Member,
        counters: Counters,
        term: int,
        stored_plan: dict[str, Any] | None,
    ) -> None:
        self._settings = settings
        self.spec = model.decoder
        self._full_model = describe_model(settings, model, own_status.model_revision)
        self._num_stages = count_stages(self.spec, settings)
        self._own_status = own_status
        self._store = redis_address(settings.redis_url) if settings.redis_url else "memory"
        self._counters = counters
        self.epoch = term
        self.model = self._full_model
        if stored_plan and stored_plan["revision"] != own_status.model_revision:
            stored_plan = None
        self.snapshot = Snapshot(term, plan=stored_plan)
        self._succession = Succession(stored_plan, self.spec, self._num_stages)
        self._awaits_stages = True
        self._pipeline: Pipeline | None = None
        self._peers: list[Peer] = []
        self._plan: Plan | None = None
        self._served_plan: Plan | None = None
        self._standbys: Standbys | None = None
        self._longest_load_s = 0.0
        self._last_failure = ""
        self._watchdog = Watchdog()
        self._changed = asyncio.Event()
        self._changed.set()

    @property
    def pipeline(self) -> Pipeline | None:
        return self._pipeline if self._pipeline and self._pipeline.is_connected else None

    def gateway(self, incarnation: str) -> Peer | None:
        gateways = (peer for peer in self._peers if peer.status.role == pb.ROLE_GATEWAY)
        return next((peer for peer in gateways if peer.status.incarnation == incarnation), None)

    def join(self, peer: Peer) -> None:
        for earlier in [other for other in self._peers if other.status.incarnation == peer.status.incarnation]:
            self.leave(earlier)
        self._peers.append(peer)
        if self._plan and peer.is_stage:
            self._plan.assign(peer)
        self._changed.set()

    def leave(self, peer: Peer, how: str = "was lost") -> None:
        if peer not in self._peers:
            return
        self._peers.remove(peer)
        peer.expelled.set()
        if self._plan and peer in self._plan.stages:
            self._end_epoch(f"{self._plan.name(peer)} {how}")
        elif not peer.is_draining:
            log.warning("%s %s", peer, how)
        if self._pipeline and peer.status.role == pb.ROLE_VISION_ENCODER:
            self._pipeline.on_encoder_lost(peer.status.address, f"{peer} {how}")
        self._changed.set()

    def on_report(self, peer: Peer, report: pb.Report) -> None:
        kind, plan = report.WhichOneof("kind"), self._plan
        peer.silent_ticks = peer.quiet_ticks = 0
        if kind == "status":
            before, peer.status = peer.status, report.status
            self._longest_load_s = max(self._longest_load_s, peer.status.stage.load_seconds)
            if _plan_inputs(before) != _plan_inputs(peer.status):
                self._changed.set()
        elif plan is None or peer not in plan.stages:
            return
        elif kind == "result" and self._pipeline:
            self._pipeline.on_result(report.result)
        elif kind == "labels":
            peer.add_labels(report.labels)
        elif kind == "prefetched" and self._pipeline:
            self._pipeline.on_prefetched(report.prefetched)
        elif kind == "link_failure" and report.link_failure.epoch == plan.epoch and peer is not plan.stages[-1]:
            self._cut_off(plan, plan.stages.index(peer) + 1, report.link_failure.error)

    async def run(self) -> None:
        tick_s = quick_beat_s(self._settings.failure_timeout)
        freezes = FreezeWatch(tick_s).run(
            lambda: self.pipeline.plan.stages if self.pipeline else [],
            lambda peer: self.leave(peer, f"was silent for {FROZEN_TICKS * tick_s:g} s and answered no ping"),
        )
        asyncio.get_running_loop().call_later(REJOIN_S, self._stop_awaiting_stages)
        await run_together(self._follow_changes(), self._keep_watch(), freezes)

    def tick(self) -> None:
        """Once for each heartbeat that a member owes."""
        timeout = self._settings.failure_timeout
        for peer in list(filter(Watchdog.is_silent, self._peers)):
            self.leave(peer, f"was silent for {timeout:g} s")
        if self._plan and self.pipeline:
            index = self._watchdog.cut_off(self._plan.statuses, self.pipeline.batcher.last_step)
            if index is not None:
                self._cut_off(self._plan, index, f"no step has reached it for {timeout:g} s")
        if self._standbys and self._standbys.tick(timeout / BEATS_PER_TIMEOUT):
            self._changed.set()

    def close(self) -> None:
        self._end_epoch("the scheduler gave up the lead", planned=True)
        for peer in self._peers:
            peer.expelled.set()
        self._peers.clear()

    def unavailable(self) -> str:
        """Why the pipeline takes no sequences, or "" if it does."""
        if self.pipeline:
            return ""
        cause = f"{self._last_failure}; " if self._last_failure else ""
        if self._plan:
            return f"{cause}waiting for stage {', '.join(map(str, self._plan.loading() or [0]))} to get ready"
        return f"{cause}{sum(peer.is_stage for peer in self._peers)} of {self._num_stages} stages have joined"

    def describe(self) -> pb.Mesh:
        stages = self._plan.stages if self._plan else []
        members = [self._own_status, *(peer.status for peer in stages + [p for p in self._peers if p not in stages])]
        latest = self._served_plan.statuses if self._served_plan else []
        joined = [peer.status.stage for peer in self._peers]
        return pb.Mesh(
            epoch=self.epoch,
            unavailable=self.unavailable() or self._missing_service(),
            model=self.model,
            members=sorted(members, key=lambda member: _REQUEST_ORDER.index(member.role)),
            load=self.load(),
            store=self._store,
            takes_cache_salt=True,
            adapters=describe_adapters(latest, joined, self.pipeline is not None),
            steps_in_flight=self.pipeline.batcher.limits.steps_in_flight if self.pipeline else 0,
            recovery_timeout_s=self._settings.recovery_timeout
            or max(LEAST_RECOVERY_TIMEOUT_S, LOADS_PER_RECOVERY_TIMEOUT * self._longest_load_s),
        )

    def load(self) -> pb.Load:
        return measure_load(self._counters, self.pipeline)

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._direct_standbys()
            if self._plan is None and (plan := self._best_plan()):
                self._start_epoch(plan)
            if self._plan and self._pipeline is None and not self._plan.loading():
                self._start_pipeline(self._plan)
            self._publish()

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(until_beat(self._settings.failure_timeout / BEATS_PER_TIMEOUT))
            self.tick()

    def _stop_awaiting_stages(self) -> None:
        self._awaits_stages = False
        self._changed.set()

    def _missing_service(self) -> str:
        serving = {peer.status.role for peer in self._peers if peer.status.state == pb.STATE_SERVING}
        needs = {pb.ROLE_TOKENIZER: self.model.takes_text, pb.ROLE_VISION_ENCODER: self.model.takes_images}
        return next((f"no {role_name(role)} is serving" for role in needs if needs[role] and role not in serving), "")

    def _direct_standbys(self) -> None:
        """None has work while the pipeline does not serve: a draining stage then goes at once."""
        if self._plan and self._standbys:
            idle = [peer for peer in self._peers if peer.is_stage and peer not in self._plan.stages]
            idle = [peer for peer in idle if not peer.is_draining] if self.pipeline else []
            if leaving := self._standbys.drain(idle):
                self._end_epoch(f"{self._plan.name(leaving)} is draining", planned=True)
            elif lacking := self._standbys.restore_adapters(idle):
                self._end_epoch(f"{self._plan.name(lacking)} gives way to a standby with more adapters", planned=True)
            else:
                self._standbys.order_mirrors(idle)
        for peer in self._peers:
            if peer.is_stage and peer.is_draining and not (self._plan and peer in self._plan.stages):
                peer.send(pb.Directive(dismissal=pb.Dismissal()))

    def _best_plan(self) -> Plan | None:
        """Leaves out the smallest stage for as long as the model does not fit. At the first start that is an error."""
        peers = [peer for peer in self._peers if peer.is_stage]
        served, epochs = self._served_plan, [peer.status.stage.epoch for peer in peers]
        has_run = served is not None or any(epochs)
        if self._awaits_stages and self._succession.misses_a_stage(peers):
            return None
        split = served.layers if served else self._succession.split(peers)
        placed = [peer.status.stage for peer in peers if peer.status.stage.HasField("last_layers")]
        adapters = served.adapters if served else common_offer(placed)
        while stages := choose_stages(peers, self._num_stages, has_run, split, adapters):
            try:
                return Plan.make(1 + max(self.epoch, *epochs), stages, self.spec, self._settings, served, split)
            except NoRoomError as error:
                if not has_run:
                    raise
                self._last_failure = str(error)
                peers.remove(min(stages, key=lambda peer: peer.status.stage.capacity.memory_bytes))
        return None

    def _start_epoch(self, plan: Plan) -> None:
        self._plan, self.epoch, self._standbys = plan, plan.epoch, Standbys(plan)
        self._awaits_stages = False
        for peer in self._peers:
            if peer.is_stage:
                plan.assign(peer)
        log.info("epoch %d: layers %s", plan.epoch, ", ".join(f"{r.start}:{r.stop}" for r in plan.layers))

    def _start_pipeline(self, plan: Plan) -> None:
        self.model = narrow_model(self._full_model, plan)
        self._pipeline = Pipeline(
            plan, self._counters, on_connect=self._changed.set, on_failure=lambda error: self._cut_off(plan, 0, error)
        )
        limits = self._pipeline.batcher.limits
        self._served_plan, self._watchdog = plan, Watchdog()
        log.info(
            "serving: context %d tokens (the model's limit is %d), KV cache %d tokens, %d step(s) in flight",
            self.model.max_model_len,
            self.spec.max_positions,
            (limits.num_blocks or limits.num_window_blocks) * limits.block_size,
            limits.steps_in_flight,
        )
        for adapter in describe_adapters(plan.statuses, [], is_serving=True):
            if adapter.unavailable:
                log.warning("requests for the adapter %s are refused: %s", adapter.name, adapter.unavailable)

    def _cut_off(self, plan: Plan, index: int, error: str) -> None:
        plan.stages[index].failure_score += RECEIVER_SCORE
        if index:
            plan.stages[index - 1].failure_score += SENDER_SCORE
        self._end_epoch(f"{plan.name(plan.stages[index])} is cut off: {error}")

    def _end_epoch(self, reason: str, planned: bool = False) -> None:
        if self._plan:
            log.log(logging.INFO if planned else logging.WARNING, "epoch %d ends: %s", self.epoch, reason)
        if self._pipeline:
            self._pipeline.close(reason, planned)
        self._plan, self._pipeline, self._standbys, self._last_failure = None, None, None, reason
        self._changed.set()

    def _publish(self) -> None:
        if self.pipeline:
            self._last_failure = ""
        mesh = self.describe()
        for peer in self._peers:
            if peer.status.role == pb.ROLE_GATEWAY or peer.status.tower:
                peer.send(pb.Directive(mesh=mesh))
        members = {
            m.incarnation: {"role": role_name(m.role), "state": state_name(m.state), "address": m.address, "pid": m.pid}
            for m in mesh.members
        }
        stored = self._plan.stored(self.model) if self._plan else self.snapshot.plan  # the last, for the next leader
        self.snapshot = Snapshot(self.epoch, members, stored)


def _plan_inputs(status: pb.Member) -> tuple[object, ...]:
    """What of a status can change the plan. The rest changes with every step."""
    stage, mirror = status.stage, status.stage.mirror
    return status.state, stage.epoch, stage.preloaded, mirror.address, mirror.caught_up, bool(mirror.error)
