"""Picks a token by Gumbel-max, with noise that depends only on (seed, index, token id).

`Sampling` in proto/vlmesh/v1/sequence.proto defines the arithmetic.
"""

import numpy as np

from ..common.tensors import Array
from ..v1.sequence_pb2 import Sampling

# Noise lies between -2.82 and 16.64, so a token this far behind the best can never win.
_NOISE_SPAN = 19.5


def _mix(x: Array) -> Array:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))  # type: ignore[no-any-return]


def gumbel_noise(seed: int, index: int, token_ids: Array) -> Array:
    key = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(index))
    bits = (_mix(key + token_ids.astype(np.uint64)) >> np.uint64(41)).astype(np.int32)
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))


def sample(logits: Array, sampling: Sampling, index: int) -> int:
    """`logits` is [vocabulary], in float32. `index` is the number of tokens before the one to pick."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise FloatingPointError("the logits are not finite; if the weights are sound, try --dtype float32")
    if sampling.temperature == 0:
        return best
    with np.errstate(over="ignore"):
        scores = (logits - logits[best]) / np.float32(sampling.temperature)
    candidates = np.flatnonzero(scores >= max(_cutoff(scores, sampling), -_NOISE_SPAN))
    return int(candidates[(scores[candidates] + gumbel_noise(sampling.seed, index, candidates)).argmax()])


def _cutoff(scores: Array, sampling: Sampling) -> float:
    """The lowest score that top_k and top_p keep."""
    if 0 < sampling.top_k < len(scores):
        scores = np.partition(scores, -sampling.top_k)[-sampling.top_k :]
    if not 0 < sampling.top_p < 1:
        return float(scores.min())
    ranked = np.sort(scores)[::-1]
    mass = np.cumsum(np.exp(ranked), dtype=np.float64)
    return float(ranked[np.searchsorted(mass, sampling.top_p * mass[-1])])
