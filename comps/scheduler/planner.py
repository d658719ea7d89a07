"""Splits a decoder's layers between stages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..common.errors import VlmeshError
from ..models.spec import DecoderSpec
from ..v1.membership_pb2 import StageStatus
from .layer_split import ranges_of


@dataclass(frozen=True)
class Capacity:
    """What one stage has to offer."""

    memory_bytes: float = float("inf")
    bytes_per_weight: float = 2.0


def split_layers(spec: DecoderSpec, stages: Sequence[Capacity]) -> list[range]:
    """Minimises the slowest stage's time, with at least one layer each and weights that fit in memory.

    Time follows the weights that a step multiplies by, so the head counts and the embedding lookup does not.
    Layers are alike, so giving each to the stage that it slows least is optimal.
    """
    if len(stages) > spec.num_layers:
        raise VlmeshError(f"{len(stages)} stages need a layer each, but the model has {spec.num_layers}")
    last = len(stages) - 1

    def cost(index: int, num_layers: int) -> int:
        return num_layers * spec.layer_parameters + (index == last) * spec.head_parameters

    def fits(index: int, num_layers: int) -> bool:
        parameters = cost(index, num_layers) + (index == 0) * spec.head_parameters
        return parameters * stages[index].bytes_per_weight <= stages[index].memory_bytes

    counts = [0] * len(stages)
    for placed in range(spec.num_layers):
        candidates = [placed] if placed <= last else range(len(stages))
        roomy = [index for index in candidates if fits(index, counts[index] + 1)]
        if not roomy:
            sizes = ", ".join(f"{stage.memory_bytes / 2**30:.2f}" for stage in stages)
            raise VlmeshError(f"the weights do not fit in stages of {sizes} GiB; add stages or memory")
        counts[min(roomy, key=lambda index: cost(index, counts[index] + 1))] += 1
    return ranges_of(counts)


def count_lanes(stages: Sequence[StageStatus]) -> int:
    """How many stages can compute at once without sharing cores, which is the useful number of steps in flight."""
    by_host = defaultdict(list)
    for stage in stages:
        by_host[stage.host_id].append(stage)
    lanes = 0
    for neighbours in by_host.values():
        num_cpus = len({cpu for stage in neighbours for cpu in stage.cpus})
        threads = max(1, *(stage.num_threads for stage in neighbours))
        lanes += min(len(neighbours), max(1, num_cpus // threads))
    return lanes
