"""Splits a decoder's layers between stages. The scheduler, `vlmesh serve` and `vlmesh plan` all use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..common.errors import VlmeshError
from ..models.spec import DecoderSpec
from ..v1.membership_pb2 import Capacity, StageStatus, Workload
from .footprint import BLOCK_SIZE, Footprint
from .layer_split import ranges_of

# Without --max-model-len, balance is given up for a context this long, but not for a longer one.
WANTED_CONTEXT = 8192
SHORTEST_CONTEXT = 512
WANTED_RESIDENT_IMAGES = 8
STEP_TOKENS, GPU_STEP_TOKENS = 1024, 2048
_MOST_STATE_BYTES = 3 << 30  # a tensor on the wire has at most 4 GiB


class PlanOptions(Protocol):
    """The flags that a plan depends on."""

    @property
    def max_model_len(self) -> int | None: ...
    @property
    def max_num_seqs(self) -> int: ...
    @property
    def max_num_batched_tokens(self) -> int | None: ...
    @property
    def max_resident_images(self) -> int | None: ...
    def manual_split(self) -> list[range] | None: ...


class NoRoomError(VlmeshError):
    """The model does not fit these stages. More of them might do."""


@dataclass(frozen=True)
class Split:
    """Each stage's layers, and what they need of its memory for a workload."""

    layers: list[range]
    workload: Workload
    footprints: list[Footprint]

    @classmethod
    def of(cls, spec: DecoderSpec, stages: Sequence[Capacity], workload: Workload, layers: list[range]) -> "Split":
        footprints = [Footprint.of_layers(spec, c, workload, r) for c, r in zip(stages, layers, strict=True)]
        return cls(layers, workload, footprints)

    @property
    def fits(self) -> bool:
        return all(footprint.fits for footprint in self.footprints)


def plan_layers(spec: DecoderSpec, stages: Sequence[Capacity], options: PlanOptions) -> Split:
    """Until a split fits, it halves what was not given: a GPU's step, the images held, and then the context."""
    num_images = options.max_resident_images or WANTED_RESIDENT_IMAGES
    if num_images * spec.max_image_rows * spec.hidden_size * 4 > _MOST_STATE_BYTES:
        most = _MOST_STATE_BYTES // (spec.max_image_rows * spec.hidden_size * 4)
        raise VlmeshError(f"--max-resident-images may be {most} at most, since one step may carry them all")
    context = options.max_model_len or min(spec.default_context, WANTED_CONTEXT)
    on_gpus = all(stage.on_gpu for stage in stages)
    step_tokens = options.max_num_batched_tokens or (GPU_STEP_TOKENS if on_gpus else STEP_TOKENS)
    while True:
        workload = Workload(
            max_step_tokens=min(step_tokens, options.max_num_seqs * context),
            max_num_seqs=min(options.max_num_seqs, step_tokens),
            context=context,
            max_cross_rows=num_images * spec.max_image_rows,
        )
        split = Split.of(spec, stages, workload, options.manual_split() or split_layers(spec, stages, workload))
        if split.fits:
            break
        if step_tokens > STEP_TOKENS and not options.max_num_batched_tokens:
            step_tokens //= 2
            continue
        if spec.cross_layers and num_images > 1 and not options.max_resident_images:
            num_images //= 2
            continue
        if options.max_model_len or context <= SHORTEST_CONTEXT:
            index, worst = max(enumerate(split.footprints), key=lambda pair: pair[1].missing_bytes)
            raise NoRoomError(
                f"the model does not fit {len(stages)} stage(s): with {worst.num_layers} layer(s) and a context of "
                f"{context}, stage {index} needs {worst.needed_bytes / 2**30:.2f} GiB and has "
                f"{worst.capacity.memory_bytes / 2**30:.2f}"
            )
        context //= 2
    room = min(footprint.pool_tokens for footprint in split.footprints)
    if room < (options.max_model_len or BLOCK_SIZE):
        asked = f"--max-model-len {options.max_model_len}" if options.max_model_len else "a block"
        raise NoRoomError(f"{asked} does not fit: --kv-cache-memory holds {room} tokens")
    return split


def split_layers(spec: DecoderSpec, stages: Sequence[Capacity], workload: Workload) -> list[range]:
    """Minimises the slowest stage's time, with at least one layer each, within memory if any split is.

    Time follows the weights that a rank multiplies by, so the head counts and the embedding lookup does not.
    On a CPU prompts take about half of the time, and they skip the head, so there it counts half.
    Layers are alike, so giving each to the stage that it slows least is optimal.
    """
    if len(stages) > spec.num_layers:
        raise VlmeshError(f"{len(stages)} stages need a layer each, but the model has {spec.num_layers}")
    last, counts = len(stages) - 1, [1] * len(stages)

    def cost(index: int) -> tuple[int, float]:
        """Of one more layer: the bytes that it would lack, then the time."""
        count = counts[index] + 1
        start = spec.num_layers - count if index == last else index
        footprint = Footprint.of_layers(spec, stages[index], workload, range(start, start + count), cuts_known=False)
        head_share = (index == last) * (1 if stages[index].on_gpu else 0.5)
        weights = count * spec.layer_parameters + head_share * spec.head_parameters
        return footprint.missing_bytes, weights / max(stages[index].num_ranks, 1)

    for _ in range(spec.num_layers - len(stages)):
        counts[min(range(len(stages)), key=cost)] += 1
    balanced = ranges_of(counts)
    if spec.cross_layers and not Split.of(spec, stages, workload, balanced).fits:
        packed = _pack(spec, stages, workload)
        return packed if Split.of(spec, stages, workload, packed).fits else balanced
    return balanced


def _pack(spec: DecoderSpec, stages: Sequence[Capacity], workload: Workload) -> list[range]:
    """Fills each stage in turn. Cross-attention layers need less memory than the rest, so the cuts matter."""
    layers, start = [], 0
    for index, capacity in enumerate(stages[:-1]):
        ends = range(spec.num_layers - (len(stages) - 1 - index), start, -1)
        end = next((e for e in ends if Footprint.of_layers(spec, capacity, workload, range(start, e)).fits), start + 1)
        layers.append(range(start, end))
        start = end
    return [*layers, range(start, spec.num_layers)]


def max_pool_blocks(spec: DecoderSpec, options: PlanOptions) -> int:
    """Enough for all running sequences at full length, and as much again for the prefix cache."""
    return min(2 * options.max_num_seqs * -(-(options.max_model_len or spec.default_context) // BLOCK_SIZE), 1 << 22)


def count_micro_batches(stages: Sequence[StageStatus]) -> int:
    """How many stages can compute at once without sharing cores, which is the useful number of steps in flight."""
    # In containers every stage calls its GPU cuda:0, so a stage on a GPU always counts.
    on_cpus = [stage for stage in stages if not stage.capacity.on_gpu]
    count = len(stages) - len(on_cpus)
    for host_id in {stage.host_id for stage in on_cpus}:
        neighbours = [stage for stage in on_cpus if stage.host_id == host_id]
        num_cpus = len({cpu for stage in neighbours for cpu in stage.cpus})
        threads = max(1, *(stage.num_threads for stage in neighbours))
        count += min(len(neighbours), max(1, num_cpus // threads))
    return count
