"""Which LoRA adapters a pipeline can apply: those that all of its stages have, with one digest."""

from collections.abc import Iterable, Sequence

from ...common.errors import VlmeshError
from ...common.rpc.versions import ADAPTERS
from ...v1 import membership_pb2 as pb

Offer = frozenset[tuple[str, str]]
"""Names, each with its digest."""

_SHOWN_DIGITS = 12


class AdapterUnavailableError(VlmeshError):
    pass


def offer_of(stage: pb.StageStatus) -> Offer:
    """One without the feature would ignore Chunk.adapter, whatever it lists."""
    return frozenset(item for item in stage.adapters.items() if all(item) and ADAPTERS in stage.features)


def common_offer(stages: Iterable[pb.StageStatus]) -> Offer:
    offers = list(map(offer_of, stages))
    return frozenset.intersection(*offers) if offers else frozenset()


def best_offer(stages: Sequence[pb.StageStatus], num_stages: int, served: Offer) -> Offer:
    """What some `num_stages` of them can apply together: the most of what is `served`, then the most in all."""
    offers = list(map(offer_of, stages))

    def merit(offer: Offer) -> tuple[object, ...]:
        able = [stage for stage, own in zip(stages, offers, strict=True) if offer <= own]
        num_placed = sum(stage.HasField("index") for stage in able)
        return len(able) >= num_stages, len(offer & served), len(offer), num_placed, sorted(offer)

    distinct = {*offers, common_offer(stages)}
    return max({one & other for one in distinct for other in distinct}, key=merit)


def describe_adapters(
    pipeline: Sequence[pb.StageStatus], members: Sequence[pb.StageStatus], is_serving: bool
) -> list[pb.Adapter]:
    """`pipeline` is the latest, if there has been one, and `members` are all stages that have joined."""
    offered = frozenset().union(*map(offer_of, [*pipeline, *members]))
    held = frozenset().union(*map(offer_of, pipeline or members))
    adapters = []
    for name in sorted({name for name, _ in offered}):
        digests = [digest for own, digest in held if own == name]
        reason = _why_unavailable(name, pipeline) if is_serving else ""
        adapters.append(pb.Adapter(name=name, digest=digests[0] if len(digests) == 1 else "", unavailable=reason))
    return adapters


def digest_to_apply(name: str, wanted: str, pipeline: Sequence[pb.StageStatus]) -> str:
    """`wanted` is the digest that the sequence began with, if any."""
    if reason := _why_unavailable(name, pipeline):
        raise AdapterUnavailableError(f"the adapter {name[:256]!r} cannot be applied: {reason}")
    digest = pipeline[0].adapters[name]
    if wanted not in ("", digest):
        raise AdapterUnavailableError(f"the files of the adapter {name!r} have changed since the request began")
    return digest


def _why_unavailable(name: str, pipeline: Sequence[pb.StageStatus]) -> str:
    for index, stage in enumerate(pipeline):
        if ADAPTERS not in stage.features:
            return f"stage {index} lacks the feature {ADAPTERS}"
        if not (own := stage.adapters.get(name)):
            return f"stage {index} was not given it in --lora-modules"
        if own != (first := pipeline[0].adapters[name]):
            digests = f"{own[:_SHOWN_DIGITS]}, not {first[:_SHOWN_DIGITS]}"
            return f"stage {index} has other files for it than stage 0 (the digest {digests})"
    return ""
