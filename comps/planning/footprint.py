"""The memory that one rank of a stage needs, from the configuration alone."""

from collections import Counter
from dataclasses import dataclass

from ..models.spec import DecoderSpec
from ..v1.membership_pb2 import Capacity, Workload
from .layer_sizes import LayerSize, layer_sizes
from .pools import BLOCK_SIZE, MAX_BLOCKS, PoolRule, Pools

OFFLOAD_SLOTS = 2
EXTRA_LOGIT_ROWS = 64  # of a step, for guesses and for scoring prompts
MAX_SCORED_RUN_ROWS = 288  # of a two-way run in a prompt that is scored, whose logits are all live at once


def most_rows(workload: Workload) -> int:
    """Of a step."""
    return workload.max_step_tokens + workload.max_run_rows


def most_logit_rows(workload: Workload) -> int:
    usual = min(workload.max_num_seqs + EXTRA_LOGIT_ROWS, workload.max_step_tokens)
    return usual + min(workload.max_run_rows, MAX_SCORED_RUN_ROWS)


def layer_bytes(spec: DecoderSpec, capacity: Capacity, ranks: int) -> list[int]:
    """What each layer's weights take on one of so many ranks."""
    own = list(capacity.layer_bytes_per_weight)
    widths = own if len(own) == spec.num_layers else [capacity.bytes_per_weight] * spec.num_layers
    return [int(size.weights * width) for size, width in zip(layer_sizes(spec, ranks), widths, strict=True)]


@dataclass(frozen=True)
class Footprint:
    capacity: Capacity
    num_layers: int
    num_offloaded_layers: int
    weight_bytes: int
    """All of the stage's weights, over all ranks, wherever they are."""

    fixed_bytes: int
    """What the fullest rank needs on its device besides the pools."""

    unit_bytes: Pools
    rule: PoolRule

    @classmethod
    def of_layers(cls, spec: DecoderSpec, capacity: Capacity, workload: Workload, layers: range) -> "Footprint":
        return Sizer(spec, capacity, workload).footprint(layers)

    @property
    def wanted_pools(self) -> Pools:
        """For one sequence of the workload's context."""
        return self.rule.for_context(self.rule.workload.context)

    @property
    def needed_bytes(self) -> int:
        """With the wanted pools, or with those that the user fixed."""
        return self.fixed_bytes + (self.capacity.kv_cache_bytes or self.wanted_pools.num_bytes(self.unit_bytes))

    @property
    def missing_bytes(self) -> int:
        return max(self.needed_bytes - self.capacity.memory_bytes, 0)

    @property
    def fits(self) -> bool:
        return not self.missing_bytes

    @property
    def pool_bytes(self) -> int:
        """A GPU's free room is of no use to anything else. Host memory is, so the pools take a quarter of it."""
        room = max(self.capacity.memory_bytes - self.fixed_bytes, 0)
        share = room if self.capacity.on_gpu else min(max(room // 4, self.needed_bytes - self.fixed_bytes), room)
        return self.capacity.kv_cache_bytes or share

    def pools(self, max_blocks: int = MAX_BLOCKS) -> Pools:
        return self.rule.within(self.pool_bytes, self.unit_bytes, max_blocks)


class Sizer:
    """Gives the footprints of many ranges of layers on one kind of stage."""

    def __init__(self, spec: DecoderSpec, capacity: Capacity, workload: Workload) -> None:
        self._spec, self._capacity, self._workload = spec, capacity, workload
        self._ranks = max(capacity.num_ranks, 1)
        self._sizes = layer_sizes(spec, self._ranks)
        self._layer_bytes = layer_bytes(spec, capacity, self._ranks)
        self._rule = PoolRule.of(spec, workload)

    def footprint(self, layers: range) -> Footprint:
        spec, capacity = self._spec, self._capacity
        own = Counter(self._sizes[layers.start : layers.stop])
        all_layers = sum(self._layer_bytes[layers.start : layers.stop])
        layer = all_layers // len(layers)
        head_width = capacity.head_bytes_per_weight or capacity.bytes_per_weight
        head = int((layers.stop == spec.num_layers) * spec.head_parameters * head_width / self._ranks)
        table_values = (layers.start == 0) * spec.head_parameters
        if inputs := spec.layer_inputs:
            table_values += inputs.vocab_size * inputs.size * len(layers)
        tables = table_values * (capacity.bytes_per_embedding_value or 2)
        held_tables = 0 if capacity.on_gpu or capacity.embedding_on_disk else tables  # the host holds a GPU's
        offloaded = min(capacity.offload_bytes // layer, len(layers))
        offloaded = offloaded if offloaded > OFFLOAD_SLOTS else 0  # fewer would save nothing
        resident = all_layers - max(offloaded - OFFLOAD_SLOTS, 0) * layer + head
        adapters = sum(capacity.adapter_bytes[layers.start : layers.stop + (layers.stop == spec.num_layers)])
        return Footprint(
            capacity,
            len(layers),
            offloaded,
            weight_bytes=self._ranks * (all_layers + head + adapters) + tables,
            fixed_bytes=capacity.runtime_bytes + resident + adapters + held_tables + self._working_bytes(layers, own),
            unit_bytes=Pools(*(self._unit_bytes(own, pool) for pool in Pools._fields)),
            rule=self._rule,
        )

    def _working_bytes(self, layers: range, own: Counter[LayerSize]) -> int:
        spec, capacity, workload = self._spec, self._capacity, self._workload
        activations = most_rows(workload) * max(size.activations for size in own)
        # What a row carries besides its hidden state comes in, is laid out for the layers, and goes on.
        carried = 3 * (spec.row_size(layers.start) - spec.hidden_size)
        carried += 2 * len(layers) * spec.layer_inputs.size if spec.layer_inputs else 0
        logits = (layers.stop == spec.num_layers) * most_logit_rows(workload) * spec.vocab_size
        # One step may bring the states of all images. The host holds them as they wait, come in and go out.
        states = (1 if capacity.on_gpu else 4) * (workload.max_cross_rows + spec.max_image_rows) * spec.hidden_size
        per_image_row = sum(count * size.kv_values for size, count in own.items() if size.keeps == "images")
        working = activations * capacity.bytes_per_activation + 4 * (most_rows(workload) * carried + logits + states)
        return working + workload.max_cross_rows * per_image_row * capacity.bytes_per_kv_value

    def _unit_bytes(self, own: Counter[LayerSize], pool: str) -> int:
        width, extra = self._capacity.bytes_per_kv_value, self._capacity.extra_bytes_per_kv_head
        return sum(
            count * (BLOCK_SIZE * (size.kv_values * width + size.kv_heads * extra) + 4 * size.state_values)
            for size, count in own.items()
            if size.keeps == pool
        )
