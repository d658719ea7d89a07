"""Products with packed matrices, and with stacks of experts whether packed or not.

A program takes a tile of outputs and of rows. The weights are the left operand, which a GPU takes from registers. Their
levels are exact in the rows' type, and scales multiply the float32 sums, so no weight is rounded. Few rows make too few
tiles to keep the memory busy, so the inputs are split among programs as well, and a second kernel adds their sums.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ......models.tensors.quantised_matrix import BITS
from ...quantised.packed import WORD_BITS, Matrix, Packed, PackedMatrix, Weight, num_outputs, parts_of
from .codes import levels, widened
from .routing import Picks, find_tile

SHORT_ROWS = 16
MAX_ROWS = 256
"""For more it pays to dequantise a matrix once, and leave the product to torch."""

_PROGRAMS_PER_CORE = 4
_MIN_SPLIT = 512  # inputs
_INTERPRETED_CORES = 2
_UNPACKED_VALUES = 1 << 26
_FINISH_COLUMNS = 256


class Tiling(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_stages: int


def _tiling(is_short: bool, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(SHORT_ROWS if is_short else 32, 64, 8, 2)
    return Tiling(SHORT_ROWS, 64, 4, 4) if is_short else Tiling(64, 128, 8, 3)


@triton.jit(do_not_specialize=["num_rows"])
def _product(
    target: tl.tensor,
    x: tl.tensor,
    num_rows: int,
    counts: tl.tensor,
    picked_rows: tl.tensor,
    sources: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    CODE: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The target is [splits, rows, all outputs]. Without a code, `words` is a plain [experts, N, columns]."""
    STEPS: tl.constexpr = (COLUMNS + PLANES * WIDTH - 1) // (PLANES * WIDTH)
    SPAN: tl.constexpr = PLANES if RUN >= PLANES * WIDTH else RUN // WIDTH
    if counts is None:
        expert, first, end = tl.full([], 0, tl.int64), tl.program_id(1) * ROWS, num_rows
    else:
        expert, first, end = find_tile(counts, tl.program_id(1), EXPERTS, ROWS)
    if first >= end:
        return
    rows, outputs = first + tl.arange(0, ROWS), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    taken = rows if picked_rows is None else tl.load(picked_rows + rows, rows < end, 0)
    inputs, lanes = x + taken.to(tl.int64)[None, :] * INPUTS, tl.arange(0, SPAN * WIDTH)
    share = tl.cdiv(STEPS, tl.num_programs(2))
    begin = tl.program_id(2) * share

    if CODE is None:
        tile = words + (expert * N + outputs[:, None]) * COLUMNS + lanes[None, :]
    else:
        tile = words + (expert * STEPS * N + outputs[:, None]) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        groups += expert * STEPS * PLANES
        of_expert = expert * GROUPS * N
        if zeros is not None:
            zeros += of_expert
        scales += of_expert
        own = tl.load(groups + tl.minimum(begin, STEPS - 1) * PLANES) * N
        scale = tl.load(scales + own + outputs, outputs < N, 0)
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(begin, tl.minimum(begin + share, STEPS)):
        if CODE is None:
            columns = step * WIDTH + lanes
            weights = tl.load(tile + step * WIDTH, (outputs < N)[:, None] & (columns < COLUMNS)[None, :], 0)
            values = tl.load(inputs + columns[:, None], (columns < COLUMNS)[:, None] & (rows < end)[None, :], 0)
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
        else:
            packed = tl.load(tile + tl.cast(step, tl.int64) * (N * WIDTH // 2), (outputs < N)[:, None], 0)
            for run in tl.static_range(0, PLANES, SPAN):
                zero = None if zeros is None else tl.load(zeros + own + outputs[:, None], (outputs < N)[:, None], 0)
                # The next run's scales are asked for now, so that they are here when it ends.
                own = tl.load(groups + tl.minimum(step * PLANES + run + SPAN, STEPS * PLANES - 1)) * N
                next_scale = tl.load(scales + own + outputs, outputs < N, 0)
                columns = (step * PLANES + run) * WIDTH + lanes
                exists = (columns < COLUMNS)[:, None] & (rows < end)[None, :]
                if sources is not None:
                    columns = tl.load(sources + expert * COLUMNS + columns)
                values = tl.load(inputs + columns[:, None], exists, 0)
                weights = levels(packed, zero, run, SPAN, CODE, values.dtype)
                sums += tl.dot(weights, values, input_precision="ieee") * widened(scale)[:, None]
                scale = next_scale

    if factors is not None:
        sums *= tl.load(factors + expert * N + outputs, outputs < N, 0)[:, None]
    lines = tl.program_id(2).to(tl.int64) * num_rows + rows
    places = target + lines[None, :] * ALL_OUTPUTS + FIRST_OUTPUT + outputs[:, None]
    tl.store(places, sums, (outputs < N)[:, None] & (rows < end)[None, :])


@triton.jit(do_not_specialize=["num_splits", "adds"])
def _finish(
    target: tl.tensor,
    partial: tl.tensor,
    bias: tl.tensor,
    num_splits: int,
    adds: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    exists, total = columns < WIDTH, tl.zeros([COLUMNS], tl.float32)
    for split in range(num_splits):
        total += tl.load(partial + (split * tl.num_programs(1) + row) * WIDTH + columns, exists, 0)
    if bias is not None:
        total += tl.load(bias + columns, exists, 0).to(tl.float32)
    if adds != 0:
        total += tl.load(target + row * WIDTH + columns, exists, 0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, total, exists)


@triton.jit(do_not_specialize=["first_row"])
def _unpack(
    target: tl.tensor,
    first_row: int,
    words: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    CODE: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    step, rows, lanes = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    outputs = first_row + rows
    exists = (outputs < N)[:, None]
    packed = tl.load(
        words + (step.to(tl.int64) * N + outputs[:, None]) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :], exists, 0
    )
    for plane in tl.static_range(PLANES):
        own = tl.load(groups + step * PLANES + plane) * N + outputs
        zero = None if zeros is None else tl.load(zeros + own[:, None], exists, 0)
        scale = widened(tl.load(scales + own, outputs < N, 0))
        if factors is not None:
            scale *= tl.load(factors + outputs, outputs < N, 0)
        columns = ((step * PLANES + plane) * WIDTH + lanes)[None, :]
        weights = levels(packed, zero, plane, 1, CODE, tl.float32) * scale[:, None]
        tl.store(target + rows[:, None] * COLUMNS + columns, weights, exists & (columns < COLUMNS))


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    """add_to + x weight' + bias, in the place of `add_to` if there is one."""
    width = sum(map(num_outputs, weight.parts))
    result = x.new_empty(len(x), width) if add_to is None else add_to.contiguous()
    if len(x) > MAX_ROWS:
        _multiply_unpacked(result, x, weight, adds=add_to is not None)
        return result if bias is None else result.add_(bias)
    if not len(x):
        return result
    tiling = _tiling(len(x) <= SHORT_ROWS, x.dtype)
    num_tiles = triton.cdiv(len(x), tiling.rows)
    programs = num_tiles * triton.cdiv(max(map(num_outputs, weight.parts)), tiling.outputs)
    wanted = _PROGRAMS_PER_CORE * _num_cores(x.device) * 4 // tiling.num_warps
    num_splits = max(min(wanted // programs, x.shape[1] // _MIN_SPLIT), 1)
    partial = x.new_empty(num_splits, len(x), width, dtype=torch.float32)
    _launch(partial, x, weight, tiling, num_tiles)
    grid = (triton.cdiv(width, _FINISH_COLUMNS), len(x))
    _finish[grid](result, partial, bias, num_splits, int(add_to is not None), width, _FINISH_COLUMNS)
    return result


def multiply_by_experts(x: Tensor, stack: Weight, picks: Picks, gathers: bool) -> Tensor:
    """A row for each pick, in the picks' order. `x` has such rows too, unless they are to be gathered from it."""
    count, num_picks = len(picks.counts), len(picks.rows)
    is_short = len(picks.places) <= most_short_rows(count, picks.places.shape[1])
    if not is_short and isinstance(stack, Tensor) and _torch_groups(stack):
        ends = picks.counts.cumsum(0, dtype=torch.int32)
        return torch.nn.functional.grouped_mm(x[picks.rows] if gathers else x, stack.mT, offs=ends)
    tiling, result = _tiling(is_short, x.dtype), x.new_empty(1, num_picks, sum(map(num_outputs, parts_of(stack))))
    num_tiles = min(num_picks, (num_picks + count * (tiling.rows - 1)) // tiling.rows)
    _launch(result, x, stack, tiling, num_tiles, picks.counts, picks.rows if gathers else None)
    return result[0]


def most_short_rows(num_experts: int, num_active: int) -> int:
    """Of a step whose experts take short tiles, which they then fill by half on average."""
    return min(num_experts * SHORT_ROWS // 2 // num_active, MAX_ROWS)


def _torch_groups(stack: Tensor) -> bool:
    """Elsewhere torch loops over the experts on the host."""
    on_hopper = stack.is_cuda and torch.cuda.get_device_capability(stack.device) == (9, 0)
    return on_hopper and stack.dtype == torch.bfloat16 and not any(size % 8 for size in stack.shape[1:])


@functools.cache
def _num_cores(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _INTERPRETED_CORES
    )


def _launch(
    target: Tensor,
    x: Tensor,
    weight: Weight,
    tiling: Tiling,
    num_tiles: int,
    counts: Tensor | None = None,
    picked_rows: Tensor | None = None,
) -> None:
    first, (num_splits, num_rows, width) = 0, target.shape
    for part in parts_of(weight):
        own, sources = x.contiguous(), None
        if isinstance(part, Tensor):
            matrix = (part, *[None] * 5, *part.shape[-2:], 0, 1, 128 // x.itemsize, 128)
        else:
            matrix = (
                *_arguments(part),
                part.scales.shape[1],
                *_planes(part),
                part.run if x.itemsize == 2 else _planes(part)[1],
            )
            own, sources = (part.inputs(own), None) if counts is None else (own, part.sources)
        _product[(triton.cdiv(num_outputs(part), tiling.outputs), num_tiles, num_splits)](
            target,
            own,
            num_rows,
            counts,
            picked_rows,
            sources,
            *matrix,
            1 if counts is None else len(counts),
            own.shape[1],
            first,
            width,
            tiling.rows,
            tiling.outputs,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        first += num_outputs(part)


def _arguments(matrix: PackedMatrix) -> tuple[object, ...]:
    scales = matrix.scales.view(torch.uint8) if matrix.scales.itemsize == 1 else matrix.scales
    tensors = (matrix.words.view(torch.uint32), matrix.groups, scales, matrix.zeros, matrix.factors)
    return *tensors, matrix.code, matrix.num_rows, matrix.num_columns


def _planes(matrix: PackedMatrix) -> tuple[int, int]:
    """Their number in a step, and their width."""
    return WORD_BITS // BITS[matrix.code], matrix.words.shape[3]


def _multiply_unpacked(result: Tensor, x: Tensor, weight: Packed, adds: bool) -> None:
    targets = result.split([num_outputs(part) for part in weight.parts], dim=1)
    for part, target in zip(weight.parts, targets, strict=True):
        own = part.inputs(x) if isinstance(part, PackedMatrix) else x
        step = max(_UNPACKED_VALUES // own.shape[1] // 256, 1) * 256
        for start in range(0, target.shape[1], step):
            columns = target[:, start : start + step]
            columns.addmm_(own, _unpacked(part, start, columns.shape[1], x.dtype).T, beta=int(adds))


def _unpacked(matrix: Matrix, first_row: int, num_rows: int, dtype: torch.dtype) -> Tensor:
    """The rows end with the matrix, or are whole tiles."""
    if isinstance(matrix, Tensor):
        return matrix[first_row : first_row + num_rows]
    result, height = matrix.words.new_empty(num_rows, matrix.num_columns, dtype=dtype), 64
    grid = (matrix.words.shape[1], triton.cdiv(num_rows, height))
    _unpack[grid](result, first_row, *_arguments(matrix), *_planes(matrix), height)
    return result
