"""Picks tokens as sampling/gumbel.py does, with the same noise, and with no sorting.

The best noisy score among the tokens above a floor wins, if top_p keeps that token. If it does not, top_p keeps no
token at or below it either, so the floor rises past it and the search runs again. That takes about 1 / top_p turns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 8192


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _noise(key: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    bits = (_mix(key + token_ids.to(tl.uint64)) >> 41).to(tl.int32)
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _logits_at(row: tl.tensor, token_ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + token_ids, token_ids < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _best(
    row: tl.tensor,
    key: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    refused: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens whose scores are at least `floor` and more than `refused`."""
    best, winner = -float("inf"), 0
    for start in range(0, VOCAB, COLUMNS):
        token_ids = start + tl.arange(0, COLUMNS)
        scores = tl.div_rn(_logits_at(row, token_ids, VOCAB) - top, temperature)
        highest = tl.max(scores)
        if (highest >= floor) & (highest > refused):
            noisy = tl.where((scores >= floor) & (scores > refused), scores + _noise(key, token_ids), -float("inf"))
            value, place = tl.max(noisy, 0, return_indices=True)
            winner = tl.where(value > best, start + place, winner)
            best = tl.maximum(best, value)
    return winner


@triton.jit
def _above(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    bound: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of exp(score) over the tokens whose scores exceed the bound, and their number."""
    mass, count = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        scores = tl.div_rn(_logits_at(row, start + tl.arange(0, COLUMNS), VOCAB) - top, temperature)
        mass += tl.where(scores > bound, tl.exp(scores), 0)
        count += (scores > bound).to(tl.int32)
    return tl.sum(mass.to(tl.float64)), tl.sum(count)


@triton.jit
def _pick(
    target: tl.tensor,
    logits: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    kth_logits: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    turn = tl.program_id(0).to(tl.int64)
    row = logits + turn * VOCAB
    largest, faults = tl.full([COLUMNS], -float("inf"), tl.float32), tl.zeros([COLUMNS], tl.int32)
    places = tl.zeros([COLUMNS], tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        token_ids = start + tl.arange(0, COLUMNS)
        x = _logits_at(row, token_ids, VOCAB)
        places, largest = tl.where(x > largest, token_ids, places), tl.where(x > largest, x, largest)
        faults |= (x != x).to(tl.int32)
    top = tl.max(largest)
    winner = tl.min(tl.where(largest == top, places, VOCAB))
    temperature, top_p, floor = (
        tl.load(floats + 3 * turn),
        tl.load(floats + 3 * turn + 1),
        tl.load(floats + 3 * turn + 2),
    )

    if (tl.max(faults) > 0) | (tl.abs(top) == float("inf")):
        winner = -1
    elif temperature > 0:
        seed, index = tl.load(integers + 3 * turn), tl.load(integers + 3 * turn + 1)
        top_k = tl.load(integers + 3 * turn + 2)
        key = _mix(_mix(seed.to(tl.uint64)) + index.to(tl.uint64))
        kth = tl.div_rn(tl.load(kth_logits + turn) - top, temperature)
        floor = tl.maximum(floor, kth)
        winner = _best(row, key, top, temperature, floor, -float("inf"), VOCAB, COLUMNS)
        if (top_p > 0) & (top_p < 1):
            total, count = _above(row, top, temperature, kth, VOCAB, COLUMNS)
            total += (top_k - count) * tl.exp(kth)  # of the tokens that tie for the last places, only those count
            searching = top_p > 0
            while searching:
                score = tl.div_rn(tl.load(row + winner).to(tl.float32) - top, temperature)
                better, _ = _above(row, top, temperature, score, VOCAB, COLUMNS)
                searching = (better >= top_p * total) & (score < 0)
                if searching:
                    winner = _best(row, key, top, temperature, floor, score, VOCAB, COLUMNS)
    tl.store(target + turn, winner)


def pick(logits: Tensor, integers: Tensor, floats: Tensor, kth_logits: Tensor) -> Tensor:
    """A token for each row, or -1 if its logits are not finite.

    A row of `integers` is its seed, index and top_k; one of `floats` its temperature, top_p and lowest score.
    `kth_logits` has its top_k-th largest logit in float32, or -inf.
    """
    (count, vocab_size), logits = logits.shape, logits.contiguous()
    result = logits.new_empty(count, dtype=torch.int32)
    columns = min(_COLUMNS, triton.next_power_of_2(vocab_size))
    _pick[(count,)](result, logits, integers, floats, kth_logits, vocab_size, columns, num_warps=16)
    return result
