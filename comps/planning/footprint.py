"""The memory that one rank of a stage needs, from the configuration alone."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..models.layer_spec import LayerSpec
from ..models.spec import DecoderSpec
from ..v1.membership_pb2 import Capacity, Workload

BLOCK_SIZE = 32  # the only size that OpenVINO's paged attention takes on a CPU
OFFLOAD_SLOTS = 2
EXTRA_LOGIT_ROWS = 64  # of a step, for guesses and for scoring prompts


class _LayerSize(NamedTuple):
    """One rank's share of a layer, in values."""

    weights: float
    activations: int
    """A row's largest live tensors: a gated MLP's three, and several copies of the hidden states."""

    kv_per_token: int
    kv_per_image_row: int
    cached_heads: int

    @classmethod
    def of(cls, layer: LayerSpec, ranks: int) -> "_LayerSize":
        """The layer has that rank's heads, and the whole MLP."""
        mixer, mlp, hidden = layer.mixer, layer.mlp, layer.hidden_size
        weights = (2 * (mixer.query_size + mixer.key_size) + (2 + mlp.gated) * mlp.size / ranks) * hidden
        per_token, per_image_row = (2 * mixer.key_size * (mixer.sees == what) for what in ("past", "images"))
        cached_heads = mixer.num_kv_heads if per_token else 0
        return cls(weights, 3 * mlp.size // ranks + 6 * hidden, per_token, per_image_row, cached_heads)

    def kv_bytes(self, capacity: Capacity) -> int:
        """For one token."""
        return self.kv_per_token * capacity.bytes_per_kv_value + self.cached_heads * capacity.extra_bytes_per_kv_head


@functools.lru_cache(16)
def _layer_sizes(spec: DecoderSpec, ranks: int) -> tuple[_LayerSize, ...]:
    return tuple(_LayerSize.of(layer, ranks) for layer in spec.for_rank(ranks).layers)


def _usual_mix(sizes: tuple[_LayerSize, ...], num_layers: int) -> Counter[_LayerSize]:
    """Each rarer kind of layer has its share, rounded up."""
    (commonest, _), *others = Counter(sizes).most_common()
    mix = Counter({size: -(-num_layers * count // len(sizes)) for size, count in others})
    return mix + Counter({commonest: num_layers - mix.total()})


@dataclass(frozen=True)
class Footprint:
    capacity: Capacity
    num_layers: int
    num_offloaded_layers: int
    weight_bytes: int
    """All of the stage's weights, over all ranks, wherever they are."""

    fixed_bytes: int
    """What the fullest rank needs on its device besides the KV pool."""

    kv_bytes_per_token: int
    wanted_kv_bytes: int

    @classmethod
    def of_layers(
        cls, spec: DecoderSpec, capacity: Capacity, workload: Workload, layers: range, cuts_known: bool = True
    ) -> "Footprint":
        """While the cuts are not known, the stage is taken to have its share of each kind of layer."""
        num_layers, first, last = len(layers), layers.start == 0, layers.stop == spec.num_layers
        ranks, width = max(capacity.num_ranks, 1), capacity.bytes_per_weight
        sizes = _layer_sizes(spec, ranks)
        own = Counter(sizes[layers.start : layers.stop]) if cuts_known else _usual_mix(sizes, num_layers)
        all_layers = sum(count * int(size.weights * width) for size, count in own.items())
        layer = all_layers // num_layers
        head = int(last * spec.head_parameters * width / ranks)
        embedding = first * spec.head_parameters * (capacity.bytes_per_embedding_value or 2)
        held_embedding = 0 if capacity.on_gpu or capacity.embedding_on_disk else embedding  # the host holds a GPU's
        offloaded = min(capacity.offload_bytes // layer, num_layers)
        offloaded = offloaded if offloaded > OFFLOAD_SLOTS else 0  # fewer would save nothing
        resident = all_layers - max(offloaded - OFFLOAD_SLOTS, 0) * layer + head
        activations = workload.max_step_tokens * max(size.activations for size in own)
        logits = last * min(workload.max_num_seqs + EXTRA_LOGIT_ROWS, workload.max_step_tokens) * spec.vocab_size
        # One step may bring the states of all images. The host holds them as they wait, come in and go out.
        states = (1 if capacity.on_gpu else 4) * (workload.max_cross_rows + spec.max_image_rows) * spec.hidden_size
        per_image_row = sum(count * size.kv_per_image_row for size, count in own.items()) * capacity.bytes_per_kv_value
        working = activations * capacity.bytes_per_activation + 4 * (logits + states)
        working += workload.max_cross_rows * per_image_row
        # A stage without such layers counts as having one, so that its pool has a size in tokens.
        per_token = sum(count * size.kv_bytes(capacity) for size, count in own.items())
        per_token = per_token or max(size.kv_bytes(capacity) for size in sizes)
        return cls(
            capacity,
            num_layers,
            offloaded,
            weight_bytes=ranks * (all_layers + head) + embedding,
            fixed_bytes=capacity.runtime_bytes + resident + held_embedding + working,
            kv_bytes_per_token=per_token,
            wanted_kv_bytes=-(-workload.context // BLOCK_SIZE) * BLOCK_SIZE * per_token,
        )

    @property
    def needed_bytes(self) -> int:
        """With room for one sequence of the workload's context, or for the pool that the user fixed."""
        return self.fixed_bytes + (self.capacity.kv_cache_bytes or self.wanted_kv_bytes)

    @property
    def missing_bytes(self) -> int:
        return max(self.needed_bytes - self.capacity.memory_bytes, 0)

    @property
    def fits(self) -> bool:
        return not self.missing_bytes

    @property
    def pool_bytes(self) -> int:
        """A GPU's free room is of no use to anything else. Host memory is, so the pool takes a quarter of it."""
        room = max(self.capacity.memory_bytes - self.fixed_bytes, 0)
        share = room if self.capacity.on_gpu else min(max(room // 4, self.wanted_kv_bytes), room)
        return self.capacity.kv_cache_bytes or share

    @property
    def pool_tokens(self) -> int:
        return self.pool_bytes // (self.kv_bytes_per_token * BLOCK_SIZE) * BLOCK_SIZE
