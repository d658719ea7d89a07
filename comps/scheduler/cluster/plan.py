"""Which stage has which layers, for one epoch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...common.rpc.versions import stage_features
from ...models.spec import DecoderSpec
from ...planning.footprint import Footprint
from ...planning.planner import max_pool_blocks, plan_layers
from ...planning.pools import BLOCK_SIZE, PoolRule, Pools
from ...v1 import membership_pb2 as pb
from ...v1.tensor_pb2 import DTYPE_FLOAT32, DType
from ..settings import SchedulerSettings
from .adapters import Offer, common_offer
from .members import Peer


@dataclass(frozen=True)
class Plan:
    epoch: int
    stages: list[Peer]
    layers: list[range]
    workload: pb.Workload
    spec: DecoderSpec
    settings: SchedulerSettings

    @classmethod
    def make(
        cls,
        epoch: int,
        stages: list[Peer],
        spec: DecoderSpec,
        settings: SchedulerSettings,
        previous: "Plan | None",
        loaded: list[range] | None = None,
    ) -> "Plan":
        """Keeps the previous plan's split where it fits, or that of another leader, so that only a new stage loads."""
        if previous and all(previous.has_room(peer, index) for index, peer in enumerate(stages)):
            return cls(epoch, stages, previous.layers, previous.workload, spec, settings)
        split = plan_layers(spec, [peer.status.stage.capacity for peer in stages], settings, loaded)
        return cls(epoch, stages, split.layers, split.workload, spec, settings)

    @property
    def statuses(self) -> list[pb.StageStatus]:
        return [peer.status.stage for peer in self.stages]

    @property
    def pools(self) -> Pools:
        """The smallest that any stage has, of those that the model uses."""
        spec, statuses = self.spec, self.statuses
        return Pools(
            spec.keeps_all_tokens * min(status.num_blocks for status in statuses),
            bool(spec.sliding_window) * min(status.num_window_blocks for status in statuses),
            spec.is_recurrent * min(status.num_states for status in statuses),
        )

    @property
    def pool_rule(self) -> PoolRule:
        return PoolRule.of(self.spec, self.workload)

    @cached_property
    def features(self) -> list[frozenset[str]]:
        """Of each stage."""
        return list(map(stage_features, self.statuses))

    @cached_property
    def adapters(self) -> Offer:
        return common_offer(self.statuses)

    @property
    def wire_dtype(self) -> str:
        """By default float32, unless all stages are on GPUs and compute in one narrower type."""
        if self.settings.dtype != "auto":
            return f"DTYPE_{self.settings.dtype.upper()}"
        first, *others = {status.arithmetic if status.capacity.on_gpu else DTYPE_FLOAT32 for status in self.statuses}
        return DType.Name(first if first and not others else DTYPE_FLOAT32)

    def has_room(self, peer: Peer, index: int) -> bool:
        return self._footprint(peer.status.stage, index).fits

    def bytes_beside(self, peer: Peer) -> int:
        """What the stages take of its host's memory with full pools. A container without a limit cannot tell."""
        return sum(
            self._footprint(status, index).fixed_bytes * status.capacity.num_ranks + status.kv_cache_bytes
            for index, status in enumerate(self.statuses)
            if status.host_id and status.host_id == peer.status.stage.host_id and not status.capacity.on_gpu
        )

    def _footprint(self, status: pb.StageStatus, index: int) -> Footprint:
        return Footprint.of_layers(self.spec, status.capacity, self.workload, self.layers[index])

    def assignment(self, index: int) -> pb.Assignment:
        return pb.Assignment(
            epoch=self.epoch,
            index=index,
            layers=pb.LayerRange(first=self.layers[index].start, end=self.layers[index].stop),
            next_address=self.stages[index + 1].status.address if index + 1 < len(self.stages) else "",
            block_size=BLOCK_SIZE,
            wire_dtype=self.wire_dtype,
            max_model_len=self.settings.max_model_len or self.spec.default_context,
            max_num_blocks=max_pool_blocks(self.spec, self.settings),
            workload=self.workload,
        )

    def assign(self, peer: Peer) -> None:
        """A stage that has no place in the plan goes on standby."""
        own = self.assignment(self.stages.index(peer)) if peer in self.stages else pb.Assignment(epoch=self.epoch)
        peer.send(pb.Directive(assignment=own))

    def loading(self) -> list[int]:
        return [
            index
            for index, peer in enumerate(self.stages)
            if (peer.status.state, peer.status.stage.epoch) != (pb.STATE_SERVING, self.epoch)
        ]

    def name(self, peer: Peer) -> str:
        return f"stage {self.stages.index(peer)} at {peer.status.address}"

    def stored(self, model: pb.Model) -> dict[str, Any]:
        stages = [
            {"incarnation": peer.status.incarnation, "layers": [layers.start, layers.stop]}
            for peer, layers in zip(self.stages, self.layers, strict=True)
        ]
        return {"model": model.name, "revision": model.revision, "block_size": BLOCK_SIZE, "stages": stages}
