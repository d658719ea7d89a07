"""Computes steps for one range of layers. It knows nothing of sockets."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from ..common.errors import BadInputError
from ..common.rpc.tensors import Array
from ..models.spec import EMBEDDING
from ..v1 import stage_pb2 as pb
from .backends import load_backend
from .backends.base import BackendConfig, Batch, View
from .embedding_file import load_embedding
from .rope import Rope
from .sampling.logits import Logits
from .sampling.sampler import logit_rows
from .weights import StageWeights

_SPARE_BLOCKS = 32  # as many sequences can start a new block in a step that is computed ahead


class Runner:
    def __init__(
        self, backend: str, config: BackendConfig, weights: StageWeights, embedding_on_disk: bool = False
    ) -> None:
        self.config = config
        self._rope = Rope(config.spec)
        self.backend = load_backend(backend, config, weights)
        self._embedding = load_embedding(weights, embedding_on_disk) if EMBEDDING in weights else None
        self.weight_bytes = self.backend.weight_bytes + (0 if self._embedding is None else self._embedding.nbytes)
        self.num_blocks = 0
        spec = config.spec
        is_whole = len(config.layers) == spec.num_layers and not spec.cross_layers
        self.num_spare_blocks = _SPARE_BLOCKS if is_whole and self.backend.works_in_background else 0
        """They follow the pool, and the scheduler does not know of them. Only a stage that looks ahead has any."""

    def allocate(self, num_blocks: int) -> None:
        """Makes the KV pool, then runs two steps so that the first request does not pay for lazy set-up."""
        self.backend.allocate(num_blocks + self.num_spare_blocks)
        self.num_blocks = num_blocks
        for num_tokens in (8, 1):
            chunk = pb.Chunk(num_tokens=num_tokens, block_ids=[0], sampling={})
            step = pb.Step(chunks=[chunk], token_ids=[0] * num_tokens, positions=range(num_tokens))
            self.forward(step, np.ones((num_tokens, self.config.spec.hidden_size), np.float32))

    def embed(self, step: pb.Step, images: Mapping[str, Array]) -> Array:
        """The input of the first stage."""
        if self._embedding is None:
            raise BadInputError("the step has no hidden states, and this is not the first stage")
        hidden = self._embedding[list(step.token_ids)]
        pieces: list[pb.ImageSlice | pb.NewImage] = [*step.images, *step.new_images]
        if pieces:
            hidden = hidden.astype(np.float32)
        if missing := [piece.key for piece in pieces if piece.key not in images]:
            raise BadInputError(f"image {missing[0]} was not prefetched")
        for piece in step.images:
            rows = images[piece.key][piece.image_row : piece.image_row + piece.num_rows]
            hidden[piece.step_row : piece.step_row + piece.num_rows] = rows
        states = [images[image.key] for image in step.new_images]
        return np.concatenate([hidden, *states], dtype=np.float32) if states else hidden

    def forward(self, step: pb.Step, hidden: Array) -> Array:
        """Hidden states, or on the last stage the logits that the chunks need. The next call may reuse them.

        The states of new images follow the tokens' rows, in and out, as far as the last cross-attention layer.
        """
        batch, rows, states = self._inputs(step, hidden)
        output = self.backend.forward(batch, rows)
        passes_on = len(states) and self.config.layers.stop <= max(self.config.spec.cross_layers)
        return np.concatenate([output, states], dtype=np.float32) if passes_on else output

    def logits(self, step: pb.Step, hidden: Array) -> Logits:
        """`forward` on the last stage, for a sampler."""
        return self.backend.logits(*self._inputs(step, hidden)[:2])

    def _inputs(self, step: pb.Step, hidden: Array) -> tuple[Batch, Array, Array]:
        """With the tokens' rows, and those of new images."""
        spec, layers, num_rows = self.config.spec, self.config.layers, len(step.token_ids)
        images = step.new_images if layers.start <= max(spec.cross_layers, default=-1) else ()
        ends = list(itertools.accumulate((image.num_rows for image in images), initial=num_rows))
        if hidden.shape != (expected := (ends[-1], spec.hidden_size)):
            raise BadInputError(f"hidden states have shape {hidden.shape}, where {expected} was due")
        if not self.backend.takes_narrow_rows:
            hidden = hidden.astype(np.float32, copy=False)
        batch = self.batch(step)
        if any(layer in layers for layer in spec.cross_layers):
            batch = dataclasses.replace(
                batch,
                held_images=frozenset(step.held_images),
                new_images={image.key: hidden[ends[i] : ends[i + 1]] for i, image in enumerate(images)},
                views=_views(step),
            )
        return batch, hidden[:num_rows], hidden[num_rows:]

    def batch(self, step: pb.Step, with_spares: bool = False) -> Batch:
        """Checks all that a kernel would trust: a wrong block id would write outside the pool."""
        chunks, size = step.chunks, self.config.block_size
        if not chunks or any(
            not chunk.num_tokens or len(chunk.block_ids) != -(-(chunk.num_past + chunk.num_tokens) // size)
            for chunk in chunks
        ):
            raise BadInputError("a step needs chunks, each with tokens and with exactly the blocks that hold them")
        block_ids = [block for chunk in chunks for block in chunk.block_ids]
        if max(block_ids) >= self.num_blocks + with_spares * self.num_spare_blocks:
            raise BadInputError(f"block {max(block_ids)} is outside the pool of {self.num_blocks}")
        row_ends = list(itertools.accumulate(chunk.num_tokens for chunk in chunks))
        if not row_ends[-1] == len(step.token_ids) == len(step.positions):
            raise BadInputError("a step's chunks, token ids and positions differ in length")
        logits, states = _output_rows(chunks) if self.config.has_head else ([], [])
        cos, sin = self._rope(np.array(list(step.positions)))
        return Batch(
            cos,
            sin,
            num_past=np.array([chunk.num_past for chunk in chunks], np.int32),
            row_starts=np.array([0, *row_ends], np.int32),
            block_ids=np.array(block_ids, np.int32),
            block_starts=np.array([0, *itertools.accumulate(len(chunk.block_ids) for chunk in chunks)], np.int32),
            logit_rows=np.array(logits, np.int32),
            state_rows=np.array(states, np.int32),
        )


def _output_rows(chunks: Iterable[pb.Chunk]) -> tuple[list[int], list[int]]:
    """The rows whose logits are needed, and those whose last hidden states are."""
    logits: list[int] = []
    states: list[int] = []
    start = 0
    for chunk in chunks:
        scored, sampled = logit_rows(chunk)
        end = start + chunk.num_tokens
        if sampled.start < 0 or max(len(scored), chunk.num_pooled) > chunk.num_tokens:
            raise BadInputError("a chunk has more guesses, scores or pooled rows than tokens")
        logits += [start + row for row in (*scored, *sampled)]
        states += range(end - chunk.num_pooled, end)
        start = end
    return logits, states


def _views(step: pb.Step) -> tuple[View, ...]:
    views = tuple(View(range(v.step_row, v.step_row + v.num_rows), tuple(v.keys)) for v in step.views)
    if any(view.rows.stop > len(step.token_ids) or not (view.rows and view.keys) for view in views):
        raise BadInputError("a view needs images, and rows that lie inside the step")
    return views
