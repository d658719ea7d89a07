"""Sends rows to their experts and brings the results back, without the host ever learning who went where.

A pick is a row with one of its experts. Picks are sorted by expert, so that each expert multiplies one stretch of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import Experts

_PICKS = 1024
_COLUMNS = 512


class Picks(NamedTuple):
    weights: Tensor
    """float32 [rows, active experts]."""

    places: Tensor
    """Likewise: where each lies once they are sorted. It is int32, as are the rest."""

    rows: Tensor
    """Of the sorted picks."""

    counts: Tensor
    """Of each expert's picks."""


@triton.constexpr_function
def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _choose(
    weights: tl.tensor,
    chosen: tl.tensor,
    scores: tl.tensor,
    scales: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALISES: tl.constexpr,
) -> None:
    """Of equal scores the first wins. A row of padding may hold anything, and still gets experts that exist."""
    row, experts, turns = tl.program_id(0), tl.arange(0, _padded(EXPERTS)), tl.arange(0, _padded(ACTIVE))
    own = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    powers = tl.exp(own - tl.max(own))
    left = tl.where(experts < EXPERTS, tl.where(powers > 0, powers, 0), -1)
    bests, winners = tl.zeros(turns.shape, tl.float32), tl.zeros(turns.shape, tl.int32)
    for turn in tl.static_range(ACTIVE):
        best = tl.max(left)
        winner = tl.min(tl.where(left == best, experts, EXPERTS))
        left = tl.where(experts == winner, -1, left)
        bests, winners = tl.where(turns == turn, best, bests), tl.where(turns == turn, winner, winners)
    bests /= tl.sum(bests) if RENORMALISES else tl.sum(powers)
    if scales is not None:
        bests *= tl.load(scales + winners).to(tl.float32)
    tl.store(weights + row * ACTIVE + turns, bests, turns < ACTIVE)
    tl.store(chosen + row * ACTIVE + turns, winners, turns < ACTIVE)


@triton.jit(do_not_specialize=["num_picks"])
def _sort(
    places: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    num_picks: int,
    ACTIVE: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    """A program for each expert."""
    expert, earlier = tl.program_id(0), tl.zeros([PICKS], tl.int32)
    for start in range(0, num_picks, PICKS):
        picks = start + tl.arange(0, PICKS)
        earlier += (tl.load(chosen + picks, picks < num_picks, expert) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, num_picks, PICKS):
        picks = start + tl.arange(0, PICKS)
        is_own = tl.load(chosen + picks, picks < num_picks, -1) == expert
        own = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + picks, own, is_own)
        tl.store(rows + own, picks // ACTIVE, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its expert, its first pick, and the end of that expert's picks. A tile that is left over starts at or past it."""
    experts = tl.arange(0, _padded(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert, start = tl.sum(is_earlier.to(tl.int32)), tl.sum(tl.where(is_earlier, sizes, 0))
    first = start + (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS
    return expert.to(tl.int64), first, start + tl.load(counts + expert, expert < EXPERTS, 0)


@triton.jit(do_not_specialize=["adds"])
def _combine(
    target: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    adds: int,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exists, total = columns < WIDTH, tl.zeros([COLUMNS], tl.float32)
    for turn in tl.static_range(ACTIVE):
        place, weight = tl.load(places + row * ACTIVE + turn).to(tl.int64), tl.load(weights + row * ACTIVE + turn)
        total += weight * tl.load(results + place * WIDTH + columns, exists, 0).to(tl.float32)
    if adds != 0:
        total += tl.load(target + row * WIDTH + columns, exists, 0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, total, exists)


def route(scores: Tensor, spec: Experts, scales: Tensor | None) -> Picks:
    weights = scores.new_empty(len(scores), spec.num_active, dtype=torch.float32)
    chosen, places, rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(3))
    counts = chosen.new_empty(spec.count)
    sizes = (spec.count, spec.num_active, spec.renormalises)
    _choose[(len(scores),)](weights, chosen, scores.contiguous(), scales, *sizes, num_warps=1)
    _sort[(spec.count,)](places, rows, counts, chosen, chosen.numel(), spec.num_active, _PICKS)
    return Picks(weights, places, rows.flatten(), counts)


def combine(results: Tensor, picks: Picks, add_to: Tensor | None) -> Tensor:
    """From a row for each sorted pick. The result takes the place of `add_to` if there is one."""
    (num_rows, num_active), width = picks.weights.shape, results.shape[1]
    target = results.new_empty(num_rows, width) if add_to is None else add_to.contiguous()
    grid = (num_rows, triton.cdiv(width, _COLUMNS))
    _combine[grid](target, results, picks.weights, picks.places, int(add_to is not None), num_active, width, _COLUMNS)
    return target
