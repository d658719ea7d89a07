"""Computes steps for one range of layers. It knows nothing of sockets."""

import itertools
from collections.abc import Mapping

import numpy as np

from ..common.errors import BadInputError
from ..common.tensors import Array
from ..models.spec import EMBEDDING
from ..v1 import stage_pb2 as pb
from .backends import load_backend
from .backends.base import BackendConfig, Batch
from .rope import Rope
from .sampler import sample
from .weights import StageWeights


class Runner:
    def __init__(self, backend: str, config: BackendConfig, weights: StageWeights) -> None:
        self.config = config
        self._rope = Rope(config.spec)
        self.backend = load_backend(backend, config, weights)
        self._embedding = weights.read(EMBEDDING) if EMBEDDING in weights else None
        self.weight_bytes = self.backend.weight_bytes + (0 if self._embedding is None else self._embedding.nbytes)
        self.block_bytes = self.backend.block_bytes
        self.num_blocks = 0

    def allocate(self, num_blocks: int) -> None:
        """Makes the KV pool, then runs two steps so that the first request does not pay for lazy set-up."""
        self.backend.allocate(num_blocks)
        self.num_blocks = num_blocks
        for num_tokens in (8, 1):
            chunk = pb.Chunk(num_tokens=num_tokens, block_ids=[0], sampling={})
            step = pb.Step(chunks=[chunk], token_ids=[0] * num_tokens, positions=range(num_tokens))
            self.forward(step, np.ones((num_tokens, self.config.spec.hidden_size), np.float32))

    def embed(self, step: pb.Step, images: Mapping[str, Array]) -> Array:
        """The input of the first stage."""
        if self._embedding is None:
            raise BadInputError("the step has no hidden states, and this is not the first stage")
        hidden = self._embedding[list(step.token_ids)].astype(np.float32)
        for piece in step.images:
            if piece.key not in images:
                raise BadInputError(f"image {piece.key} was not prefetched")
            rows = images[piece.key][piece.image_row : piece.image_row + piece.num_rows]
            hidden[piece.step_row : piece.step_row + piece.num_rows] = rows
        return hidden

    def forward(self, step: pb.Step, hidden: Array) -> Array:
        """Hidden states, or on the last stage the logits of the chunks that sample. The next call may reuse them."""
        if hidden.shape != (expected := (len(step.token_ids), self.config.spec.hidden_size)):
            raise BadInputError(f"hidden states have shape {hidden.shape}, where {expected} was due")
        return self.backend.forward(self._batch(step), hidden.astype(np.float32, copy=False))

    @staticmethod
    def sample(step: pb.Step, logits: Array) -> list[int]:
        chunks = [chunk for chunk in step.chunks if chunk.HasField("sampling")]
        return [
            sample(row, chunk.sampling, chunk.num_past + chunk.num_tokens)
            for chunk, row in zip(chunks, logits, strict=True)
        ]

    def _batch(self, step: pb.Step) -> Batch:
        """Checks all that a kernel would trust: a wrong block id would write outside the pool."""
        chunks, size = step.chunks, self.config.block_size
        if not chunks or any(
            not chunk.num_tokens or len(chunk.block_ids) != -(-(chunk.num_past + chunk.num_tokens) // size)
            for chunk in chunks
        ):
            raise BadInputError("a step needs chunks, each with tokens and with exactly the blocks that hold them")
        block_ids = [block for chunk in chunks for block in chunk.block_ids]
        if max(block_ids) >= self.num_blocks:
            raise BadInputError(f"block {max(block_ids)} is outside the pool of {self.num_blocks}")
        row_ends = list(itertools.accumulate(chunk.num_tokens for chunk in chunks))
        if not row_ends[-1] == len(step.token_ids) == len(step.positions):
            raise BadInputError("a step's chunks, token ids and positions differ in length")
        logit_rows = [end - 1 for chunk, end in zip(chunks, row_ends, strict=True) if chunk.HasField("sampling")]
        cos, sin = self._rope(np.array(list(step.positions)))
        return Batch(
            cos,
            sin,
            num_past=np.array([chunk.num_past for chunk in chunks], np.int32),
            row_starts=np.array([0, *row_ends], np.int32),
            block_ids=np.array(block_ids, np.int32),
            block_starts=np.array([0, *itertools.accumulate(len(chunk.block_ids) for chunk in chunks)], np.int32),
            logit_rows=np.array(logit_rows, np.int32),
        )
