"""A real coordinator, with stages that are played by the test."""

import asyncio
import contextlib
from unittest import mock

from vlmesh.common.rpc.versions import LABELS, MIRROR
from vlmesh.scheduler.cluster.members import Peer
from vlmesh.scheduler.core.counters import Counters
from vlmesh.scheduler.runtime import pipeline
from vlmesh.scheduler.runtime.coordinator import Coordinator
from vlmesh.scheduler.runtime.freezes import FreezeWatch
from vlmesh.scheduler.settings import SchedulerSettings
from vlmesh.v1 import membership_pb2 as pb

CAPACITY = {"num_ranks": 1, "memory_bytes": 1 << 30, "bytes_per_weight": 4, "bytes_per_kv_value": 4}


class Link:
    """In the place of the one into stage 0."""

    def __init__(self, *arguments):
        self.steps = []

    async def connected(self):
        return True

    def send(self, frames):
        self.steps += [frame.step for frame in frames]

    def close(self):
        pass


class PlayedStages:
    """Answers assignments at once, as stages that load in no time would. Preloads and mirror orders are only noted."""

    def __init__(self, coordinator):
        self.coordinator, self.peers, self.preloads, self.orders, self.labels = coordinator, {}, [], {}, {}

    async def join(self, name, **stage):
        status = pb.Member(incarnation=name, role=pb.ROLE_LLM_STAGE, address=f"host:{name}", state=pb.STATE_STANDBY)
        status.stage.MergeFrom(
            pb.StageStatus(**{"capacity": CAPACITY, "num_blocks": 64, "features": [LABELS, MIRROR]} | stage)
        )
        self.peers[name] = Peer(status)
        self.coordinator.join(self.peers[name])
        await self.settle()

    async def lose(self, name):
        self.orders.pop(name, None)
        self.coordinator.leave(self.peers.pop(name))
        await self.settle()

    def report(self, name, state=None, **stage):
        status = pb.Member()
        status.CopyFrom(self.peers[name].status)
        status.MergeFrom(pb.Member(state=state, stage=stage))
        self.coordinator.on_report(self.peers[name], pb.Report(status=status))

    async def settle(self):
        for _ in range(20):
            await asyncio.sleep(0)
            for name, peer in self.peers.items():
                while not peer.directives.empty():
                    self._obey(name, peer.directives.get_nowait())

    def serving(self):
        return [m.incarnation for m in self.coordinator.describe().members if m.state == pb.STATE_SERVING]

    def split(self):
        return [len(layers) for layers in self.coordinator.pipeline.plan.layers]

    def mirrors(self):
        return {name: order.address.removeprefix("host:") for name, order in self.orders.items() if order.address}

    def _obey(self, name, directive):
        assignment = directive.assignment
        if directive.HasField("preload"):
            self.preloads.append((name, directive.preload.index))
            self.report(name, index=directive.preload.index)
        elif directive.HasField("mirror"):
            self.orders[name] = directive.mirror
        elif directive.HasField("assignment"):
            self.orders.pop(name, None)
            for field in ("index", "preloaded"):
                self.peers[name].status.stage.ClearField(field)
            if assignment.HasField("layers"):
                held = pb.HeldLabels(epoch=assignment.epoch, labels=self.labels.get(name))
                self.coordinator.on_report(self.peers[name], pb.Report(labels=held))
                self.report(name, pb.STATE_SERVING, epoch=assignment.epoch, index=assignment.index)
            else:
                self.report(name, pb.STATE_STANDBY, epoch=assignment.epoch)


@contextlib.asynccontextmanager
async def leading(model, stored=None, **flags):
    """Nobody is silent for long enough to be expelled, unless the flags say so."""
    settings = SchedulerSettings(**{"skip_tokenizer_init": True, "failure_timeout": 1000} | flags)
    coordinator = Coordinator(settings, model, pb.Member(role=pb.ROLE_SCHEDULER), Counters(), 1, stored)
    with mock.patch.object(pipeline, "StageLink", Link), mock.patch.object(FreezeWatch, "tick", return_value=None):
        task = asyncio.create_task(coordinator.run())
        try:
            yield PlayedStages(coordinator)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
