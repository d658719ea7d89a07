"""The services that have joined, and which of them may serve."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...common.address import split_address
from ...common.roles import role_name
from ...v1 import membership_pb2 as pb
from .adapters import Offer, best_offer, offer_of

# For a broken link. Either end may be at fault: the receiver gives way first, and the sender once it has failed two.
RECEIVER_SCORE, SENDER_SCORE = 3, 2


@dataclass(eq=False)
class Peer:
    """One open Join call."""

    status: pb.Member
    directives: asyncio.Queue[pb.Directive] = field(default_factory=asyncio.Queue)
    expelled: asyncio.Event = field(default_factory=asyncio.Event)
    """Ends the call. The service may join again."""

    silent_ticks: int = 0
    quiet_ticks: int = 0
    """The same in the shorter ticks of the watch for frozen stages."""

    failure_score: int = 0
    """Grows with each broken link that this stage was an end of."""

    labels: pb.HeldLabels = field(default_factory=pb.HeldLabels)
    """What a stage has reported for its latest assignment."""

    def add_labels(self, more: pb.HeldLabels) -> None:
        if more.epoch > self.labels.epoch:
            self.labels = pb.HeldLabels()
        if more.epoch >= self.labels.epoch:
            self.labels.MergeFrom(more)

    def take_labels(self) -> list[dict[int, bytes]]:
        """For each pool. Those of an earlier epoch may have been written over since."""
        held, self.labels = self.labels, pb.HeldLabels()
        pools = held.labels.blocks, held.labels.window_blocks, held.labels.states
        return [dict(pool) if held.epoch == self.status.stage.epoch else {} for pool in pools]

    def send(self, directive: pb.Directive) -> None:
        self.directives.put_nowait(directive)

    @property
    def is_stage(self) -> bool:
        return self.status.role == pb.ROLE_LLM_STAGE

    @property
    def is_draining(self) -> bool:
        return self.status.state == pb.STATE_DRAINING

    @property
    def suspicion(self) -> int:
        """A sender that has failed to reach only one stage is as good as any."""
        return self.failure_score if self.failure_score > SENDER_SCORE else 0

    def mirrors(self, layers: range) -> bool:
        return any(range(copy.layers.first, copy.layers.end) == layers for copy in self.status.stage.copies)

    def __str__(self) -> str:
        return f"{role_name(self.status.role)} at {self.status.address}"


def compare_checksums(known: dict[str, int], peer: Peer, status: pb.Member) -> str:
    """Why a member with this status may not serve, or "". One that may adds to `known`, and learns what it lacks.

    The first checksum reported for a part of the checkpoint stands, also after the member that held it is lost.
    """
    reported = status.checksums.parts
    if changed := sorted(part for part, value in reported.items() if known.get(part, value) != value):
        return (
            f"its copy of {changed[0]} differs from the one that the mesh loaded; "
            "put the checkpoint's files back, or stop all services and start them again"
        )
    known.update(reported)
    if 0 < len(reported) < len(known):
        peer.send(pb.Directive(checksums=pb.Checksums(parts=known)))
    return ""


def with_best_adapters(peers: list[Peer], num_stages: int, served: Offer) -> list[Peer]:
    """Those of these stages from which any pipeline can apply the most adapters."""
    wanted = best_offer([peer.status.stage for peer in peers], num_stages, served)
    return [peer for peer in peers if wanted <= offer_of(peer.status.stage)]


def choose_stages(
    peers: list[Peer], num_stages: int, use_spares: bool, split: Sequence[range] = (), served: Offer = frozenset()
) -> list[Peer] | None:
    """Fills the pipeline, giving a stage the place that it had or asked for. None if there are too few.

    The least suspect stages are taken, and of those the ones that keep the adapters which were `served`. A place that
    is left goes to the standby that mirrors its layers in `split`.
    """
    free = [peer for peer in peers if peer.is_stage and not peer.is_draining]
    free = [peer for peer in free if use_spares or not peer.status.stage.spare]
    if len(free) < num_stages:
        return None
    free.sort(key=lambda peer: peer.suspicion)
    free = [peer for peer in free if peer.suspicion <= free[num_stages - 1].suspicion]
    free = with_best_adapters(free, num_stages, served)
    places: dict[int, Peer] = {}
    for peer in sorted(free, key=lambda peer: -peer.status.stage.epoch):
        stage = peer.status.stage
        if stage.HasField("index") and stage.index < num_stages and stage.index not in places:
            places[stage.index] = peer
            free.remove(peer)
    for index, layers in enumerate(split):
        if index not in places and (mirror := next((peer for peer in free if peer.mirrors(layers)), None)):
            places[index] = mirror
            free.remove(mirror)
    free.sort(key=lambda peer: split_address(peer.status.address)[0])  # so that a host's stages follow each other
    return [places.get(index) or free.pop(0) for index in range(num_stages)]
