"""What the standbys do for one plan: they mirror its stages, and load the layers of one that is leaving."""

from collections import Counter

from ...common.rpc.versions import LABELS, MIRROR, stage_features
from ...v1 import membership_pb2 as pb
from .adapters import common_offer, offer_of
from .members import Peer, choose_stages, with_best_adapters
from .plan import Plan

HAND_OVER_S = 30.0


class Standbys:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._successors: dict[int, Peer] = {}
        self._mirrors: dict[int, Peer] = {}
        self._orders: dict[Peer, pb.MirrorOrder] = {}
        self._waited_s = 0.0

    def tick(self, seconds: float) -> bool:
        """Gives whether the time for a hand-over has run out."""
        if any(self._is_loaded(peer, index) for index, peer in self._successors.items()):
            self._waited_s += seconds
        return self._waited_s >= HAND_OVER_S

    def drain(self, standbys: list[Peer]) -> Peer | None:
        """Gives a draining stage that may go. It serves on while a standby loads its layers and takes its blocks."""
        plan = self._plan
        leaving = next((peer for peer in plan.stages if peer.is_draining), None)
        if leaving is None:
            return None
        index = plan.stages.index(leaving)
        able = [peer for peer in standbys if plan.has_room(peer, index)]
        others = [peer for peer in plan.stages if peer is not leaving]
        able = [peer for peer in with_best_adapters(others + able, len(plan.stages), plan.adapters) if peer in able]
        return leaving if not able or self._hand_over(index, able) else None

    def restore_adapters(self, standbys: list[Peer]) -> Peer | None:
        """Likewise a stage that lacks an adapter, once standbys would give the pipeline that one and lose it none."""
        plan = self._plan
        if any(peer.is_draining for peer in plan.stages):
            return None
        better = choose_stages(plan.stages + standbys, len(plan.stages), True, plan.layers, plan.adapters) or []
        is_gain = common_offer(peer.status.stage for peer in better) > plan.adapters
        if not (is_gain and all(plan.has_room(peer, index) for index, peer in enumerate(better))):
            return None
        index = next(index for index, peer in enumerate(better) if peer not in plan.stages)
        return plan.stages[index] if self._hand_over(index, [better[index]]) else None

    def _hand_over(self, index: int, able: list[Peer]) -> bool:
        """Has one of these standbys make ready for a place. Gives whether it is."""
        if self._successors.get(index) not in able:
            # The newest standby, since that is the one that a swap or an upgrade brought.
            successor = min(reversed(able), key=lambda peer: peer in self._successors.values())
            self._successors = {i: peer for i, peer in self._successors.items() if peer is not successor}
            self._successors[index] = successor
            successor.send(pb.Directive(preload=self._plan.assignment(index)))
        successor = self._successors[index]
        return self._is_loaded(successor, index) and self._has_handed_over(index, successor)

    def order_mirrors(self, standbys: list[Peer]) -> None:
        """Sends the orders that have changed."""
        plan = self._plan
        for index in range(len(plan.stages)):
            if mirror := self._choose_mirror(index, standbys):
                self._mirrors[index] = mirror
            else:
                self._mirrors.pop(index, None)
        idle = pb.MirrorOrder(epoch=plan.epoch)
        orders = {peer: pb.MirrorOrder(epoch=plan.epoch) for peer in plan.stages + standbys}
        for index, mirror in sorted(self._mirrors.items()):
            orders[plan.stages[index]].address = mirror.status.address
            orders[mirror].sources.append(plan.assignment(index))
            orders[mirror].neighbours_bytes = plan.bytes_beside(mirror)
        for peer, order in orders.items():
            if order != self._orders.get(peer, idle):
                peer.send(pb.Directive(mirror=order))
        self._orders = orders

    def _choose_mirror(self, index: int, standbys: list[Peer]) -> Peer | None:
        """A stage's successor, else, of those with its adapters, the one that has its copies or mirrors the fewest."""
        able = [peer for peer in standbys if self._can_mirror(peer, index)]
        if (successor := self._successors.get(index)) in able:
            return successor
        if not self._plan.settings.enable_kv_mirror:
            return None
        able = [peer for peer in able if self._plan.adapters <= offer_of(peer.status.stage)] or able
        layers, counts = self._plan.layers[index], Counter(self._mirrors.values())
        if (mirror := self._mirrors.get(index)) and mirror in able:
            # A standby that came later takes its share, so that two stages can be lost together.
            idlest = min(able, key=lambda peer: (peer.suspicion, counts[peer]))
            return idlest if counts[idlest] + 1 < counts[mirror] else mirror
        return min(able, key=lambda peer: (peer.suspicion, not peer.mirrors(layers), counts[peer]), default=None)

    def _can_mirror(self, peer: Peer, index: int) -> bool:
        """Only stages know their formats in full. Another back end or number of ranks is sure to have another."""
        plan, own, other = self._plan, peer.status.stage, self._plan.statuses[index]
        is_alike = (own.backend, own.capacity.num_ranks) == (other.backend, other.capacity.num_ranks)
        is_able = MIRROR in stage_features(own) & plan.features[index] and all(LABELS in f for f in plan.features)
        return is_alike and is_able and plan.has_room(peer, index)

    def _is_loaded(self, successor: Peer, index: int) -> bool:
        return successor.status.stage.preloaded == self._plan.assignment(index).layers

    def _has_handed_over(self, index: int, successor: Peer) -> bool:
        progress = self._plan.statuses[index].mirror
        is_over = progress.address == successor.status.address and (progress.caught_up or bool(progress.error))
        return is_over or self._waited_s >= HAND_OVER_S or not self._can_mirror(successor, index)
