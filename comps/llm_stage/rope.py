"""Rotary position tables, shared by all back ends."""

import math

import numpy as np

from ..common.rpc.tensors import Array
from ..models.spec import DecoderSpec


class Rope:
    """Rounds to float32 wherever transformers does: at position 4,000 one last bit of a frequency shows in logits."""

    def __init__(self, spec: DecoderSpec) -> None:
        rope = spec.rope
        exponents = np.arange(0, spec.head_dim, 2, dtype=np.float32) / np.float32(spec.head_dim)
        periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
        if rope.scaling == "longrope":
            periods *= np.array(rope.divisors, np.float32)
        frequencies = 1 / periods
        if rope.scaling == "linear":
            frequencies /= rope.factor
        elif rope.scaling == "llama3":
            turns = rope.original_max_positions / (2 * math.pi / frequencies)
            kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
            frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
        self._frequencies = frequencies
        self._amplitude = np.float32(rope.amplitude)

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        """Cosines and sines, each [tokens, head_dim]."""
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        return np.tile(np.cos(angles) * self._amplitude, 2), np.tile(np.sin(angles) * self._amplitude, 2)
