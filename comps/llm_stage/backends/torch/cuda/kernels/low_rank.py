"""LoRA's two products, for tiles of rows that have the same adapter. Only adapters that some row has are read."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...low_ranks import Term, Terms

TILE_ROWS = tl.constexpr(16)
"""A tile is its adapter and then its rows, each plus one. Zeros are padding, which follows the rows."""

_TERM_FIELDS = tl.constexpr(len(Term._fields))
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_MOST_SPLITS = 8  # of the inputs, or a few streams would leave most cores idle


@triton.jit
def _tile(tiles: tl.tensor, terms: tl.tensor, module: tl.tensor, MODULES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's rows, or -1, its term, and that term's rank, which is 0 if there is nothing to do."""
    tile = tiles + tl.program_id(0) * (1 + TILE_ROWS)
    term = terms + (tl.load(tile) * MODULES + module) * _TERM_FIELDS
    rows = tl.load(tile + 1 + tl.arange(0, TILE_ROWS)).to(tl.int64) - 1
    return rows[:, None], term, tl.where(tl.load(tile + 1) > 0, tl.load(term + 1), 0)


@triton.jit
def _shrink(
    shrunk: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
    terms: tl.tensor,
    tiles: tl.tensor,
    MODULES: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    module, split, first_rank = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS, tl.program_id(2) * _RANKS
    rows, term, rank = _tile(tiles, terms, module, MODULES)
    if first_rank < rank:
        ranks, sums = first_rank + tl.arange(0, _RANKS)[None, :], tl.zeros((TILE_ROWS, _RANKS), tl.float32)
        a = values + tl.multiple_of(tl.load(term), ALIGNMENT) + ranks * WIDTH
        for done in range(0, WIDTH, SPLITS * _COLUMNS):
            columns = done + split * _COLUMNS + tl.arange(0, _COLUMNS)
            x = tl.load(source + rows * WIDTH + columns[None, :], (rows >= 0) & (columns[None, :] < WIDTH), 0)
            factors = tl.load(a + columns[:, None], (ranks < rank) & (columns[:, None] < WIDTH), 0)
            sums = tl.dot(x, factors, sums, input_precision="ieee")
        part = tl.program_id(0).to(tl.int64) * MODULES * SPLITS + tl.program_id(1)
        tl.store(shrunk + (part * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]) * RANK + ranks, sums)


@triton.jit
def _expand(
    target: tl.tensor,
    shrunk: tl.tensor,
    values: tl.tensor,
    terms: tl.tensor,
    tiles: tl.tensor,
    STRIDE: tl.constexpr,
    MODULES: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    rows, term, rank = _tile(tiles, terms, tl.program_id(1), MODULES)
    count, first_column = tl.multiple_of(tl.load(term + 3), ALIGNMENT), tl.program_id(2) * _COLUMNS
    if (rank > 0) & (first_column < count):
        columns = first_column + tl.arange(0, _COLUMNS)[None, :]
        b = values + tl.multiple_of(tl.load(term), ALIGNMENT) + rank * WIDTH + columns
        first_part = (tl.program_id(0).to(tl.int64) * MODULES + tl.program_id(1)) * SPLITS
        parts = shrunk + (first_part * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]) * RANK
        places = target + rows * STRIDE + tl.multiple_of(tl.load(term + 2), ALIGNMENT) + columns
        exists = (rows >= 0) & (columns < count)
        sums = tl.load(places, exists, 0).to(tl.float32)
        for first_rank in range(0, RANK, _RANKS):
            if first_rank < rank:
                ranks, x = first_rank + tl.arange(0, _RANKS), tl.zeros((TILE_ROWS, _RANKS), tl.float32)
                for split in tl.static_range(SPLITS):
                    x += tl.load(parts + split * TILE_ROWS * RANK + ranks[None, :])
                factors = tl.load(b + ranks[:, None] * count, (ranks[:, None] < rank) & (columns < count), 0)
                sums = tl.dot(x.to(factors.dtype), factors, sums, input_precision="ieee")
        tl.store(places, sums, exists)


def add_terms(result: Tensor, x: Tensor, terms: Terms, tiles: Tensor) -> None:
    """To the product of `x`, in place."""
    heights, width = [term.num_outputs for term in terms.by_adapter[0]], x.shape[1]
    rank_blocks = triton.cdiv(terms.most_rank, _RANKS.value)
    rank, splits = rank_blocks * _RANKS.value, min(triton.cdiv(width, _COLUMNS.value), _MOST_SPLITS)
    shrunk = x.new_empty(len(tiles), len(heights), splits, TILE_ROWS.value, rank, dtype=torch.float32)
    tensors, sizes = (
        (terms.values, terms.table, tiles),
        (len(heights), rank, width, splits, math.gcd(16, width, *heights)),
    )
    _shrink[len(tiles), len(heights) * splits, rank_blocks](shrunk, x.contiguous(), *tensors, *sizes)
    grid = len(tiles), len(heights), triton.cdiv(max(heights), _COLUMNS.value)
    _expand[grid](result, shrunk, *tensors, result.stride(0), *sizes)
