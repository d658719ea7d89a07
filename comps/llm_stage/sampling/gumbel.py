"""Picks a token by Gumbel-max, with noise that depends only on (seed, index, token id).

`Sampling` in proto/vlmesh/v1/sequence.proto defines the arithmetic.
"""

import math

import numpy as np

from ...common.rpc.tensors import Array
from ...v1.sequence_pb2 import Logprobs, Sampling

# Noise lies between -2.82 and 16.64, so a token this far behind the best can never win.
NOISE_SPAN = 19.5
NOT_FINITE = "the logits are not finite; if the weights are sound, try --dtype float32"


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
        raise FloatingPointError(NOT_FINITE)
    if sampling.temperature == 0:
        return best
    with np.errstate(over="ignore"):
        scores = (logits - logits[best]) / np.float32(sampling.temperature)
    cutoff = max(_cutoff(scores, sampling), math.log(sampling.min_p) if sampling.min_p else -math.inf)
    if 0 < sampling.typical_p < 1:
        candidates = _typical(scores, np.flatnonzero((scores >= cutoff) & (scores > -np.inf)), sampling.typical_p)
    else:
        candidates = np.flatnonzero(scores >= max(cutoff, -NOISE_SPAN))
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


def _typical(scores: Array, kept: Array, mass: float) -> Array:
    """Those of the kept tokens whose surprise is nearest to the entropy."""
    log_p = scores[kept] - np.log(np.exp(scores[kept]).sum())
    p = np.exp(log_p)
    distance = np.abs(log_p - (p * log_p).sum())
    order = np.argsort(distance)
    last = min(int(np.searchsorted(np.cumsum(p[order], dtype=np.float64), mass)), len(order) - 1)
    typical: Array = kept[distance <= distance[order[last]]]
    return typical


def logprobs(logits: Array, token_id: int, num_top: int) -> Logprobs:
    largest = logits.max()
    if not np.isfinite(largest):
        raise FloatingPointError(NOT_FINITE)
    total = largest + np.log(np.exp(logits - largest).sum())
    count = min(num_top, len(logits))
    top = np.argpartition(logits, -count)[-count:] if count else np.empty(0, np.int64)
    top = top[np.lexsort((top, -logits[top]))]
    return Logprobs(logprob=logits[token_id] - total, top_ids=top.tolist(), top_logprobs=(logits[top] - total).tolist())
