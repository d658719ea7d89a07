"""Computes steps for one range of layers. It knows nothing of sockets."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from ..common.errors import BadInputError
from ..common.rpc.tensors import Array
from ..planning.pools import Pools
from ..v1 import stage_pb2 as pb
from .backends import load_backend
from .backends.base import BackendConfig, Batch
from .batches import BatchMaker, trial_chunk, views_of
from .inputs import Inputs
from .mirror.labels import LabelledPools
from .sampling.logits import Logits
from .weights import StageWeights

_SPARE_BLOCKS = 32  # as many sequences can start a new block in a step that is computed ahead


class Runner:
    def __init__(
        self, backend: str, config: BackendConfig, weights: StageWeights, embedding_on_disk: bool = False
    ) -> None:
        self.config, spec = config, config.spec
        self._make_batch = BatchMaker(config)
        self.backend = load_backend(backend, config, weights)
        self._inputs = Inputs(config, weights, embedding_on_disk)
        self.weight_bytes = self.backend.weight_bytes + self._inputs.num_bytes
        self.pools = Pools()
        self.contents = LabelledPools(self.backend, config, self.pools)
        needs_more = spec.cross_layers or spec.is_recurrent  # a wrong forecast would spoil a state
        looks_ahead = len(config.layers) == spec.num_layers and self.backend.is_on_one_gpu and not needs_more
        self.num_spare_blocks = _SPARE_BLOCKS if looks_ahead else 0
        """They follow each pool, and the scheduler does not know of them. Only a stage that looks ahead has any."""

    def allocate(self, pools: Pools, to_profile: bool = False) -> None:
        """Makes the pools, then runs two steps so that the first request does not pay for lazy set-up."""
        self.pools, self.contents = pools, LabelledPools(self.backend, self.config, pools)
        (self.backend.allocate_to_profile if to_profile else self.backend.allocate)(self._with_spares)
        for num_tokens in (8, 1):
            chunk = trial_chunk(self.config, num_tokens)
            step = pb.Step(chunks=[chunk], token_ids=[0] * num_tokens, positions=range(num_tokens))
            self.forward(step, np.ones((num_tokens, self.row_size), np.float32))

    @property
    def resident_weight_bytes(self) -> int:
        """Those that no file holds for it."""
        mapped_bytes = self.config.placement.mapped_bytes if self.config.placement else 0
        return self.weight_bytes - mapped_bytes - self._inputs.bytes_on_disk

    @property
    def row_size(self) -> int:
        """Of its input."""
        return self.config.spec.row_size(self.config.layers.start)

    def embed(self, step: pb.Step, images: Mapping[str, Array]) -> Array:
        """The input of the first stage."""
        return self._inputs.embed(step, images)

    def forward(self, step: pb.Step, hidden: Array) -> Array:
        """The next stage's input, or on the last stage the logits that the chunks need. The next call may reuse them.

        The states of new images follow the tokens' rows, in and out, as far as the last cross-attention layer.
        """
        batch, rows, states = self._prepare(step, hidden)
        output = self.backend.forward(batch, rows)
        if self.config.has_head:
            return output
        if len(states) and self.config.layers.stop <= max(self.config.spec.cross_layers):
            return np.concatenate([output, states], dtype=np.float32)
        return self._inputs.carry_on(hidden, output)

    def logits(self, step: pb.Step, hidden: Array) -> Logits:
        """`forward` on the last stage, for a sampler."""
        return self.backend.logits(*self._prepare(step, hidden)[:2])

    def batch_ahead(self, step: pb.Step) -> Batch:
        """For a step of text alone, which may use the spare blocks. Its tokens need not be known yet."""
        return self._make_batch(step, self._with_spares)

    def logits_ahead(self, step: pb.Step, batch: Batch) -> Logits:
        """Once they are."""
        hidden = self.embed(step, {})
        batch = dataclasses.replace(batch, side=self._inputs.side_rows(step, hidden))
        return self.backend.logits(batch, np.ascontiguousarray(hidden[:, : self.config.spec.hidden_size]))

    @property
    def _with_spares(self) -> Pools:
        blocks, window_blocks, states = self.pools
        return Pools(blocks + self.num_spare_blocks, window_blocks + self.num_spare_blocks, states)

    def _prepare(self, step: pb.Step, hidden: Array) -> tuple[Batch, Array, Array]:
        """With the tokens' hidden states, and the states of new images."""
        spec, layers, num_rows = self.config.spec, self.config.layers, len(step.token_ids)
        images = step.new_images if layers.start <= max(spec.cross_layers, default=-1) else ()
        ends = list(itertools.accumulate((image.num_rows for image in images), initial=num_rows))
        if hidden.shape != (expected := (ends[-1], self.row_size)):
            raise BadInputError(f"hidden states have shape {hidden.shape}, where {expected} was due")
        if not self.backend.is_on_one_gpu:
            hidden = hidden.astype(np.float32, copy=False)
        batch = self._make_batch(step, self.pools)
        if (side := self._inputs.side_rows(step, hidden)) is not None:
            return dataclasses.replace(batch, side=side), hidden[:, : spec.hidden_size].copy(), hidden[:0]
        if any(layer in layers for layer in spec.cross_layers):
            batch = dataclasses.replace(
                batch,
                held_images=frozenset(step.held_images),
                new_images={image.key: hidden[ends[i] : ends[i + 1]] for i, image in enumerate(images)},
                views=views_of(step),
            )
        return batch, hidden[:num_rows], hidden[num_rows:]
