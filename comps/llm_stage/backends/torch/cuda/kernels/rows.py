"""Kernels that work on each row by itself: norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import NormSpec

_ACTIVATION_COLUMNS = 1024


@triton.jit
def _norm(
    target: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    PLUS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    exists, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(source + places, exists, 0).to(tl.float32)
    gains = tl.load(weight + columns, exists, 0).to(tl.float32) + PLUS
    if bias is not None:
        x = tl.where(exists, x - tl.sum(x) / WIDTH, 0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gains
    if bias is not None:
        x += tl.load(bias + columns, exists, 0).to(tl.float32)
    tl.store(target + places, x, exists)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, spec: NormSpec) -> Tensor:
    """Over the last axis. With a bias it is a layer norm, else an RMS norm."""
    x, width = x.contiguous(), len(weight)
    result, padded = torch.empty_like(x), triton.next_power_of_2(width)
    sizes = spec.eps, float(spec.plus_one), width, padded
    _norm[(x.numel() // width,)](result, x, weight, bias, *sizes, num_warps=8 if padded > 1024 else 2)
    return result


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        gate = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    else:
        tl.static_assert(KIND == "silu")
        gate = tl.sigmoid(x)
    return x * gate


@triton.jit
def _activate(
    target: tl.tensor,
    source: tl.tensor,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(WIDTH, COLUMNS)
    row, columns = program // per_row, program % per_row * COLUMNS + tl.arange(0, COLUMNS)
    exists, first = columns < WIDTH, source + row * PARTS * WIDTH + columns
    x = activated(tl.load(first, exists, 0).to(tl.float32), KIND)
    if PARTS == 2:
        x *= tl.load(first + WIDTH, exists, 0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, x, exists)


def activate(x: Tensor, kind: str, num_parts: int) -> Tensor:
    """Of two parts side by side, the first is a gate: its activation multiplies the second."""
    width = x.shape[1] // num_parts
    result = x.new_empty(len(x), width)
    grid = (len(x) * triton.cdiv(width, _ACTIVATION_COLUMNS),)
    _activate[grid](result, x, kind, num_parts, width, _ACTIVATION_COLUMNS)
    return result
