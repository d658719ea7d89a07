"""The services that have joined."""

import asyncio
from dataclasses import dataclass, field

from ..common.member import role_name
from ..v1 import membership_pb2 as pb


@dataclass(eq=False)
class Peer:
    """One open Join call."""

    status: pb.Member
    directives: asyncio.Queue[pb.Directive] = field(default_factory=asyncio.Queue)

    def send(self, directive: pb.Directive) -> None:
        self.directives.put_nowait(directive)

    def __str__(self) -> str:
        return f"{role_name(self.status.role)} at {self.status.address}"


def choose_stages(peers: list[Peer], num_stages: int) -> list[Peer] | None:
    """Fills the pipeline, giving a stage the place that it had or asked for. None if there are too few."""
    free = [peer for peer in peers if peer.status.role == pb.ROLE_LLM_STAGE and peer.status.state != pb.STATE_DRAINING]
    if len(free) < num_stages:
        return None
    places: dict[int, Peer] = {}
    for peer in sorted(free, key=lambda peer: -peer.status.stage.epoch):
        stage = peer.status.stage
        if stage.HasField("index") and stage.index < num_stages and stage.index not in places:
            places[stage.index] = peer
            free.remove(peer)
    free.sort(key=lambda peer: peer.status.address.rpartition(":")[0])  # so that a host's stages follow each other
    return [places.get(index) or free.pop(0) for index in range(num_stages)]
