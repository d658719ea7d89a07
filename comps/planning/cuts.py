"""Where a decoder may be cut between stages, and which of those cuts are best."""

import functools
import itertools
from collections.abc import Callable, Sequence

from ..common.errors import VlmeshError
from ..models.spec import DecoderSpec
from ..v1.membership_pb2 import Capacity, Workload
from .footprint import Sizer, layer_bytes
from .layer_sizes import active_parameters

_Cost = tuple[int, float]
"""Of a stage: the bytes that it lacks, then its time."""

_Kind = tuple[bool, int, float]
"""Of a stage: whether it is on a GPU, its ranks, and how many times wider the head's weights are than the layers'."""


@functools.lru_cache(16)
def legal_starts(spec: DecoderSpec) -> tuple[int, ...]:
    """The layers that a stage may start with."""
    return tuple(layer for layer in range(spec.num_layers) if not (layer and spec.why_no_cut(layer)))


def check_num_stages(spec: DecoderSpec, num_stages: int) -> None:
    starts = legal_starts(spec)
    if num_stages > spec.num_layers:
        raise VlmeshError(f"--pipeline-parallel-size {num_stages} is more than the model's {spec.num_layers} layers")
    if num_stages > len(starts):
        reason = next(filter(None, map(spec.why_no_cut, range(1, spec.num_layers))))
        raise VlmeshError(
            f"--pipeline-parallel-size {num_stages} is more than the {len(starts)} part(s) that the model can be cut "
            f"into: {reason}, and so must be on its stage"
        )


def check_split(spec: DecoderSpec, split: Sequence[range]) -> None:
    if split[-1].stop != spec.num_layers:
        raise VlmeshError(f"--layer-split covers {split[-1].stop} layers, but the model has {spec.num_layers}")
    for layers in split[1:]:
        if reason := spec.why_no_cut(layers.start):
            earlier = max(start for start in legal_starts(spec) if start < layers.start)
            advice = f"; a stage can start at layer {earlier}" if earlier else ""
            raise VlmeshError(f"--layer-split cannot cut before layer {layers.start}, since {reason}{advice}")


def split_layers(spec: DecoderSpec, stages: Sequence[Capacity], workload: Workload) -> list[range]:
    """Minimises the slowest stage's time, then the next one's, within memory if any legal split is."""
    check_num_stages(spec, len(stages))
    kinds = tuple(map(_kind, stages))
    balanced, time = _balance(spec, kinds), _timer(spec, kinds)
    names = [stage.SerializeToString() for stage in stages]  # stages are mostly alike
    sizers = {name: Sizer(spec, stage, workload) for name, stage in dict(zip(names, stages, strict=True)).items()}
    missing = functools.cache(lambda name, layers: sizers[name].footprint(layers).missing_bytes)
    worst = max((missing(names[index], layers), time(index, layers)) for index, layers in enumerate(balanced))
    if not worst[0] or _is_hopeless(spec, stages):
        return list(balanced)
    best = _search(spec, len(stages), lambda index, layers: (missing(names[index], layers), time(index, layers)), worst)
    return best or list(balanced)


def _kind(stage: Capacity) -> _Kind:
    width = stage.head_bytes_per_weight / stage.bytes_per_weight if stage.head_bytes_per_weight else 1
    return stage.on_gpu, max(stage.num_ranks, 1), width


@functools.lru_cache(256)
def _balance(spec: DecoderSpec, kinds: tuple[_Kind, ...]) -> tuple[range, ...]:
    time = _timer(spec, kinds)
    return tuple(_search(spec, len(kinds), lambda index, layers: (0, time(index, layers)), (1, 0)))


def _timer(spec: DecoderSpec, kinds: Sequence[_Kind]) -> Callable[[int, range], float]:
    """Time follows the weights that a rank multiplies a row by: the head, but no embedding and no idle expert.

    On a CPU prompts take about half of the time, and they skip the head, so there it counts half.
    """
    before = _parameters_before(spec)

    def time(index: int, layers: range) -> float:
        on_gpu, ranks, width = kinds[index]
        head = (layers.stop == spec.num_layers) * spec.head_parameters * width * (1 if on_gpu else 0.5)
        return (before[layers.stop] - before[layers.start] + head) / ranks

    return time


@functools.lru_cache(16)
def _parameters_before(spec: DecoderSpec) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(active_parameters, spec.layers), initial=0))


def _is_hopeless(spec: DecoderSpec, stages: Sequence[Capacity]) -> bool:
    """Whether the layers' weights alone are too much, however they are cut."""
    least = sum(map(min, zip(*(layer_bytes(spec, stage, 1) for stage in stages), strict=True)))
    rooms = (max(s.memory_bytes + s.offload_bytes - s.runtime_bytes, 0) * max(s.num_ranks, 1) for s in stages)
    return least > sum(rooms)


def _search(spec: DecoderSpec, num_stages: int, cost: Callable[[int, range], _Cost], bound: _Cost) -> list[range]:
    """The split whose costs, from the highest down, are least and none above `bound`. More layers never cost less."""
    edges = (*legal_starts(spec), spec.num_layers)
    best: dict[int, tuple[list[_Cost], list[range]]] = {0: ([], [])}
    """By the edge at which the stages so far end."""

    for index in range(num_stages):
        earlier, best = best, {}
        last = len(edges) - num_stages + index
        for end in range(index + 1 if index + 1 < num_stages else last, last + 1):
            for start in filter(earlier.__contains__, range(end - 1, index - 1, -1)):
                layers = range(edges[start], edges[end])
                own = cost(index, layers)
                if own > (best[end][0][0] if end in best else bound):
                    break
                costs = sorted([*earlier[start][0], own], reverse=True)
                if end not in best or costs < best[end][0]:
                    best[end] = costs, [*earlier[start][1], layers]
    return best[len(edges) - 1][1] if best else []
